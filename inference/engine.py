"""One trained network, ready to give probabilities."""

import threading
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from pcaunet.geometry import Array, as_size
from pcaunet.inference.fusion import fused
from pcaunet.inference.tiling import Tiling
from pcaunet.networks.device import arithmetic_type, mixed_precision
from pcaunet.networks.unet import UNet
from pcaunet.plan import InferencePlan, StagePlan

_BATCH_VOXELS = {"cpu": 2**19, "cuda": 2**21}
_ONE_PASS_ON_A_GPU = threading.Lock()
"""Or memory would grow with the number of threads."""


class Engine:
    def __init__(self, network: UNet, stage: StagePlan, inference: InferencePlan, device: torch.device) -> None:
        self.network = network.on(device).eval().requires_grad_(False)
        self.stage, self.inference, self.device = stage, inference, device

    def tiling(self, inputs: Array) -> Tiling:
        return Tiling.choose(as_size(inputs.shape[1:]), self.stage, self.inference)

    @torch.inference_mode()
    def probabilities(self, inputs: Array) -> Array:
        """From (input, z, y, x) to (class, z, y, x)."""
        batch_voxels = _BATCH_VOXELS[self.device.type]
        with _ONE_PASS_ON_A_GPU if self.device.type == "cuda" else nullcontext():
            tensor = torch.tensor(inputs, device=self.device)
            return self.tiling(inputs).run(self._tiles, tensor, batch_voxels).cpu().numpy()

    def _tiles(self, tiles: Tensor) -> Tensor:
        # The guide and the prior are channels, so they flip with the image.
        batch = torch.cat([tiles, tiles.flip(-1)]) if self.inference.flip else tiles
        with mixed_precision(self.device, self.inference.precision):
            probabilities = self.network.outputs.probabilities(self._fused(batch))
        if not self.inference.flip:
            return probabilities
        straight, mirrored = probabilities.chunk(2)
        return (straight + mirrored.flip(-1)) / 2

    @cached_property
    def _fused(self) -> UNet:
        return fused(self.network, self.device, arithmetic_type(self.device, self.inference.precision))

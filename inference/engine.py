"""One trained network, ready to give probabilities."""

import threading
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from pcaunet.geometry import Array, as_size
from pcaunet.inference.fusion import fused
from pcaunet.inference.tiling import Tiling
from pcaunet.networks.device import mixed_precision
from pcaunet.networks.unet import UNet
from pcaunet.plan import InferencePlan, StagePlan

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
        with _ONE_PASS_ON_A_GPU if self.device.type == "cuda" else nullcontext():
            return self.tiling(inputs).run(self._tile, torch.tensor(inputs, device=self.device)).cpu().numpy()

    def _tile(self, tile: Tensor) -> Tensor:
        # The guide and the prior are channels, so they flip with the image.
        batch = torch.stack([tile, tile.flip(-1)]) if self.inference.flip else tile[None]
        with mixed_precision(self.device):
            probabilities = self.network.outputs.probabilities(self._fused(batch))
        return (probabilities[0] + probabilities[1].flip(-1)) / 2 if self.inference.flip else probabilities[0]

    @cached_property
    def _fused(self) -> UNet:
        return fused(self.network, self.device)

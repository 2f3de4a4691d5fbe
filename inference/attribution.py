"""One network's gradients for a set of voxels: Gunashekar et al. 2022, equations 2 to 5, over any number of tiles."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from pcaunet.geometry import Array, Size, as_size
from pcaunet.inference.hooks import MemberRun
from pcaunet.inference.tiling import Tiling, Window
from pcaunet.networks.blocks import enlarge
from pcaunet.networks.unet import UNet
from pcaunet.plan import ClassName, NetworkPlan

Method = Literal["gradcam", "hirescam"]
_PASS_BYTES = 2**31
_KEPT_BYTES = 2**29
_SMALL_FOR_TORCH = 20480
_MAPS_PER_NODE = 9
"""About how many feature maps a block holds on to for the backward pass."""


def layer_names(plan: NetworkPlan) -> list[str]:
    """From the output back to the input, so that each comes after every layer that it feeds."""
    deepest = len(plan.widths) - 1
    names = []
    for level in range(deepest):
        columns = range(deepest - level - 1, 0, -1) if plan.architecture == "unetpp" else ()
        names += [f"decoder.{level}", *(f"nested.{level}_{column}" for column in columns)]
    return names + [f"encoder.{level}" for level in range(deepest, -1, -1)]


@dataclass(frozen=True)
class _AlignedTiling(Tiling):
    """Tiles start on multiples of the total stride, so each computes the features that one pass would."""

    stride_zyx: Size

    @cached_property
    def padded_zyx(self) -> Size:
        return as_size(-(-np.array(self.shape_zyx) // self.stride_zyx) * self.stride_zyx)

    @cached_property
    def windows(self) -> list[Window]:
        shape, tile = np.floor_divide([self.padded_zyx, self.tile_zyx], self.stride_zyx)
        starts = {tuple(axis.start for axis in window[1:]) for window in Tiling(shape, tile, self.overlap).windows}
        corners = np.multiply(sorted(starts), self.stride_zyx)
        return [(slice(None), *map(slice, corner, corner + self.tile_zyx)) for corner in corners]

    def tile_weights(self) -> Tensor:
        """Steeper, so that a tile's outer quarter serves as a halo and has next to no say."""
        return super().tile_weights() ** 2


@dataclass(frozen=True)
class Attribution:
    heat: Array
    """(z, y, x), rectified and not normalised."""
    by_input: Array | None
    """(part, input channel): the sum over voxels of |gradient × input|."""


@dataclass(frozen=True)
class Probe:
    """One member's network and input, for one class. It sees the scan unflipped, and works in float32."""

    run: MemberRun
    class_name: ClassName
    network: UNet

    @classmethod
    def of(cls, run: MemberRun, class_name: ClassName) -> "Probe":
        return cls(run, class_name, run.engine.network)

    def randomised(self, layers: Sequence[str], seed: int) -> "Probe":
        """With these layers of a copy as before training. A layer gets the same draw whichever others go with it."""
        network = copy.deepcopy(self.network).cpu()
        order = ["head", *layer_names(network.plan)]
        with torch.random.fork_rng(devices=[]):
            for layer in layers:
                torch.default_generator.manual_seed(seed * len(order) + order.index(layer))
                for module in network.get_submodule(layer).modules():
                    if reset := getattr(module, "reset_parameters", None):
                        reset()
        return replace(self, network=network.on(self.run.engine.device))

    @torch.no_grad()
    def log_odds(self, inputs: Array) -> Array:
        """Of the class, for an input in place of the run's."""
        channel = self.run.plan.classes.index(self.class_name)

        def of_tiles(tiles: Tensor) -> Tensor:
            return self.network.outputs.log_odds(self._logits(tiles))[:, channel, None]

        tiling = self.run.engine.tiling(inputs)
        return tiling.run(of_tiles, self._tensor(inputs), batch_voxels=1)[0].cpu().numpy()

    @torch.enable_grad()
    def attribute(self, parts: Array, layer: str, method: Method, by_input: bool = False) -> Attribution:
        """Explains the sum of the class's raw scores, weighted by `parts` (part, z, y, x), as tiles blend them.

        The map is for all parts together. With `by_input`, each part costs a backward pass of its own.
        """
        tiling = self.tiling()
        windows = tiling.windows
        inputs = tiling.pad(self._tensor(self.run.inputs))
        seeds = tiling.pad(self._tensor(parts if by_input else parts.sum(0, keepdims=True)))
        blend = tiling.tile_weights().to(inputs.device) if len(windows) > 1 else torch.ones_like(inputs[0])
        coverage, heat = torch.zeros_like(inputs[:1]), torch.zeros_like(inputs[:1])
        for window in windows:
            coverage[window] += blend
        input_gradients = inputs.new_zeros(len(seeds) * by_input, *inputs.shape)
        weights: Tensor | float = 0.0
        kept: dict[int, Tensor] = {}

        for number, window in enumerate(windows):
            if not seeds[window].any():
                continue
            tile = inputs[window][None].detach().requires_grad_(by_input)
            features, gradient, to_inputs = self._backward(tile, seeds[window] * (blend / coverage[window]), layer)
            for part, to_input in to_inputs.items():
                input_gradients[part][window] += to_input
            if method == "hirescam":
                heat[window] += enlarge((gradient * features).sum(1, keepdim=True), tiling.tile_zyx)[0]
                continue
            # Equation 3's mean is over the whole volume, not over this tile.
            weights = weights + gradient.mean((0, 2, 3, 4)) * (blend.numel() / coverage.numel())
            if len(kept) * features.nbytes < _KEPT_BYTES:
                kept[number] = features

        if isinstance(weights, Tensor):
            for number, window in enumerate(windows):
                features = kept.pop(number) if number in kept else self._features(inputs[window][None], layer)
                weighted = (features.movedim(1, -1) @ weights)[:, None]
                heat[window] += enlarge(weighted, tiling.tile_zyx)[0] * (blend / coverage[window])
        sums = input_gradients.mul_(inputs).abs_().sum((2, 3, 4)).cpu().numpy() if by_input else None
        return Attribution(tiling.unpad(heat)[0].relu().cpu().numpy(), sums)

    def _backward(self, tile: Tensor, seeds: Tensor, layer: str) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """The layer's features and gradient, and each part's gradient at the tile if the tile asks for one."""
        with self._watching(layer) as seen:
            scores = self._raw_scores(self._logits(tile))[0]
        (features,) = seen
        targets = [features, tile] if tile.requires_grad else [features]
        gradient, to_inputs = torch.zeros_like(features), {}
        for part, seed in enumerate(seeds):
            if seed.any():
                # As a scalar, since passing the seed as grad_outputs makes torch import sympy.
                to_layer, *to_tile = torch.autograd.grad((scores * seed).sum(), targets, retain_graph=True)
                gradient += to_layer
                if to_tile:
                    to_inputs[part] = to_tile[0][0]
        return features.detach(), gradient, to_inputs

    def _logits(self, tile: Tensor) -> Tensor:
        with ExitStack() as hooks:
            for module in self.network.modules():
                if type(module) is nn.Conv3d and tile.is_cpu and torch.backends.mkldnn.is_available():
                    hooks.enter_context(module.register_forward_pre_hook(_for_onednn))
                    hooks.enter_context(module.register_forward_hook(lambda _module, _inputs, out: out.to_dense()))
            return self.network(tile)

    def _raw_scores(self, logits: Tensor) -> Tensor:
        """Before a softmax, as in the paper. A zone's own channel means nothing without the other's."""
        outputs = self.network.outputs
        return (logits if outputs.softmax else outputs.log_odds(logits))[:, outputs.channel(self.class_name)]

    @torch.no_grad()
    def _features(self, tile: Tensor, layer: str) -> Tensor:
        with self._watching(layer) as seen:
            self._logits(tile)
        return seen[0].detach()

    @contextmanager
    def _watching(self, layer: str) -> Iterator[list[Tensor]]:
        """The weights are frozen, so the graph starts at this layer unless the input asks for a gradient."""
        seen: list[Tensor] = []
        module = self.network.get_submodule(layer)
        with module.register_forward_hook(lambda _module, _inputs, output: seen.append(output.requires_grad_())):
            yield seen

    def tiling(self) -> Tiling:
        """The prediction's tiles, but smaller where their gradients would not fit in memory."""
        plan, shape_zyx = self.run.plan, as_size(self.run.inputs.shape[1:])
        largest = min(plan.inference.largest_pass_voxels, int(_PASS_BYTES / _bytes_per_voxel(plan.network)))
        tiling = Tiling.choose(shape_zyx, plan, plan.inference.model_copy(update={"largest_pass_voxels": largest}))
        if plan.network.pools_globally:
            return tiling
        return _AlignedTiling(shape_zyx, tiling.tile_zyx, tiling.overlap, plan.network.total_stride[::-1])

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.run.engine.device)


def _for_onednn(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """For one small tile, torch picks a convolution that is three times slower unless it is given oneDNN's layout."""
    (features,) = inputs
    return features.contiguous().to_mkldnn() if features.shape[:4].numel() <= _SMALL_FOR_TORCH else features


def _bytes_per_voxel(plan: NetworkPlan) -> float:
    levels = len(plan.widths)
    nodes = np.arange(levels, 0, -1) if plan.architecture == "unetpp" else np.full(levels, 2)
    shrunk = np.cumprod(np.prod(plan.strides, axis=1))
    return float(4 * _MAPS_PER_NODE * (nodes * plan.widths / shrunk).sum())

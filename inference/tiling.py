"""Running a network over a volume of any size: in one pass where that fits, else in overlapping tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcaunet.geometry import Size, as_size
from pcaunet.plan import InferencePlan, StagePlan

Window = tuple[slice, ...]
_SIGMA = 1 / 8
"""Of the tile's length."""


@dataclass(frozen=True)
class Tiling:
    shape_zyx: Size
    tile_zyx: Size
    overlap: float

    @classmethod
    def choose(cls, shape_zyx: Size, stage: StagePlan, inference: InferencePlan) -> "Tiling":
        stride = np.array(stage.network.total_stride[::-1])
        patch = np.array(stage.patch_size[::-1])
        tile = patch if stage.network.pools_globally else -(-np.array(shape_zyx) // stride) * stride
        while tile.prod() > inference.largest_pass_voxels and np.any(tile > patch):
            longest = np.argmax(tile / patch)
            tile[longest] -= stride[longest]
        return cls(shape_zyx, as_size(tile), inference.tile_overlap)

    @cached_property
    def padded_zyx(self) -> Size:
        return as_size(np.maximum(self.shape_zyx, self.tile_zyx))

    @cached_property
    def windows(self) -> list[Window]:
        """Into the padded volume. Each has a leading slice for the channels."""
        axes = []
        for length, tile in zip(self.padded_zyx, self.tile_zyx, strict=True):
            count = int(np.ceil((length - tile) / (tile * (1 - self.overlap)))) + 1
            axes.append(
                [slice(start, start + tile) for start in np.linspace(0, length - tile, count).round().astype(int)]
            )
        return [(slice(None), *window) for window in product(*axes)]

    def pad(self, channels: Tensor) -> Tensor:
        extra = np.subtract(self.padded_zyx, self.shape_zyx)[::-1].tolist()
        return functional.pad(channels, [side for total in extra for side in (total // 2, total - total // 2)])

    def unpad(self, channels: Tensor) -> Tensor:
        starts = np.subtract(self.padded_zyx, self.shape_zyx) // 2
        return channels[(slice(None), *map(slice, starts, starts + self.shape_zyx))]

    def tile_weights(self) -> Tensor:
        """A Gaussian, since a network is least sure at a tile's edge."""
        z, y, x = (torch.exp(-((torch.linspace(-0.5, 0.5, length) / _SIGMA) ** 2) / 2) for length in self.tile_zyx)
        return z[:, None, None] * y[:, None] * x

    def run(self, function: Callable[[Tensor], Tensor], inputs: Tensor, batch_voxels: int) -> Tensor:
        """`function` takes a batch of tiles, of about `batch_voxels` in all, to another. Its results are blended."""
        padded = self.pad(inputs)
        if len(self.windows) == 1:
            return self.unpad(function(padded[None])[0])
        size = max(batch_voxels // int(np.prod(self.tile_zyx)), 1)
        batches = (self.windows[start : start + size] for start in range(0, len(self.windows), size))
        results = (tile for batch in batches for tile in function(torch.stack([padded[window] for window in batch])))
        first = next(results)
        weights, total_weight = self.tile_weights().to(inputs.device), torch.zeros_like(padded[:1])
        total = first.new_zeros(len(first), *self.padded_zyx)
        for window, result in zip(self.windows, chain([first], results), strict=True):
            total[window].addcmul_(result, weights)
            total_weight[window].add_(weights)
        return self.unpad(total / total_weight)

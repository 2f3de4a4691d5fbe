"""The blocks that the four networks share. Kernels and strides are in z, y, x order here."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcaunet.geometry import Size

ONE: Size = (1, 1, 1)
SQUEEZE_RATIO = 8


class Convolution(nn.Sequential):
    """Convolution, normalisation and, unless `activate` is off, ReLU."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Size, norm: str, stride: Size = ONE, activate: bool = True
    ) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
        super().__init__(
            nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False),
            nn.BatchNorm3d(outputs) if norm == "batch" else nn.InstanceNorm3d(outputs, affine=True),
            nn.ReLU(inplace=True) if activate else nn.Identity(),
        )


class PlainBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: Size, norm: str, stride: Size = ONE, depth: int = 2) -> None:
        super().__init__(
            Convolution(inputs, outputs, kernel, norm, stride),
            *(Convolution(outputs, outputs, kernel, norm) for _ in range(depth - 1)),
        )


class SqueezeExciteBlock(nn.Module):
    """A residual block whose channels are weighted by their mean over the whole patch (Hu et al. 2019)."""

    def __init__(self, inputs: int, outputs: int, kernel: Size, norm: str, stride: Size = ONE, depth: int = 2) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            PlainBlock(inputs, outputs, kernel, norm, stride, max(depth - 1, 1)),
            Convolution(outputs, outputs, kernel, norm, activate=False),
        )
        squeezed = max(outputs // SQUEEZE_RATIO, 4)
        self.excite = nn.Sequential(nn.Linear(outputs, squeezed), nn.ReLU(), nn.Linear(squeezed, outputs), nn.Sigmoid())
        self.shortcut = Convolution(inputs, outputs, ONE, norm, stride, activate=False)

    def forward(self, features: Tensor) -> Tensor:
        residual = self.residual(features)
        weights = self.excite(residual.mean((2, 3, 4)))
        return torch.relu(residual * weights[..., None, None, None] + self.shortcut(features))


class AttentionGate(nn.Module):
    """Scales a skip connection, voxel by voxel, by what the coarser level finds there (Schlemper et al. 2019)."""

    def __init__(self, skip_width: int, coarse_width: int, stride: Size) -> None:
        super().__init__()
        self.from_skip = nn.Conv3d(skip_width, skip_width, stride, stride, bias=False)
        self.from_coarse = nn.Conv3d(coarse_width, skip_width, 1)
        self.score = Head(skip_width, 1)

    def forward(self, skip: Tensor, coarse: Tensor) -> Tensor:
        attention = self.score(torch.relu(self.from_skip(skip) + self.from_coarse(coarse))).sigmoid()
        return skip * enlarge(attention, skip.shape[2:])


class Head(nn.Conv3d):
    """A 1×1×1 convolution run as a matrix product, whose gradient stays channels-last even with one output."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)


def enlarge(features: Tensor, shape_zyx: tuple[int, ...]) -> Tensor:
    """Trilinear. Where the slices stay as they are it goes plane by plane, which is several times faster on a CPU."""
    if features.shape[2:] == shape_zyx:
        return features
    if features.shape[2] != shape_zyx[0]:
        return functional.interpolate(features, shape_zyx, mode="trilinear")
    planes = functional.interpolate(features.flatten(1, 2), shape_zyx[1:], mode="bilinear")
    return planes.unflatten(1, features.shape[1:3])

"""A copy of a trained network that gives the same numbers faster."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from pcaunet.networks.blocks import Convolution
from pcaunet.networks.unet import UNet


class _OneDnnConvolution(nn.Module):
    """Convolution and ReLU as one oneDNN call, with the kernel stored in oneDNN's own layout.

    These are the operators that torch.compile emits on a CPU; calling them directly spares its minute of compiling.
    """

    def __init__(self, convolution: nn.Conv3d, activate: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.geometry = (convolution.padding, convolution.stride, convolution.dilation, 1)
        self.activation = "relu" if activate else "none"
        self.bias, self.kernel = convolution.bias, convolution.weight.to(dtype)
        self.packed: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.kernel, *self.geometry, features.shape)
        return torch.ops.mkldnn._convolution_pointwise(
            features.to(self.kernel.dtype), self.packed, self.bias, *self.geometry, self.activation, [], ""
        )


def fused(network: UNet, device: torch.device, dtype: torch.dtype) -> UNet:
    """Each BatchNorm is folded into its convolution."""
    network = copy.deepcopy(network)
    one_dnn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for block in [module for module in network.modules() if isinstance(module, Convolution)]:
        convolution, norm, activation = block
        if isinstance(convolution, nn.Conv3d) and isinstance(norm, nn.BatchNorm3d):
            block[0], block[1] = (folded := fuse_conv_bn_eval(convolution, norm)), nn.Identity()
            if one_dnn:
                block[0], block[2] = _OneDnnConvolution(folded, isinstance(activation, nn.ReLU), dtype), nn.Identity()
    return network.on(device)

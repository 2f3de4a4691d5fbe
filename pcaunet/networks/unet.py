"""U-Net, U-SEResNet, UNet++ and Attention U-Net: one encoder-decoder, with other blocks, gates or nodes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pcaunet.geometry import Array
from pcaunet.networks.blocks import ONE, AttentionGate, Head, PlainBlock, SqueezeExciteBlock, enlarge
from pcaunet.networks.outputs import Outputs
from pcaunet.plan import ClassName, NetworkPlan, Plan


def _block(plan: NetworkPlan, level: int, inputs: int, stride: tuple[int, int, int], depth: int) -> nn.Module:
    block = SqueezeExciteBlock if plan.architecture == "seresnet" else PlainBlock
    return block(inputs, plan.widths[level], plan.kernels[level][::-1], plan.norm, stride, depth)


def _encoder_level(plan: NetworkPlan, level: int, inputs: int) -> nn.Module:
    stride = plan.strides[level][::-1]
    if plan.downsampling == "max_pool" and level > 0:
        return nn.Sequential(nn.MaxPool3d(stride), _block(plan, level, inputs, ONE, 2))
    return _block(plan, level, inputs, stride, 2)


class DecoderNode(nn.Module):
    def __init__(self, plan: NetworkPlan, level: int, skips: int) -> None:
        super().__init__()
        width, coarse_width, stride = plan.widths[level], plan.widths[level + 1], plan.strides[level + 1][::-1]
        self.up = nn.ConvTranspose3d(coarse_width, width, stride, stride, bias=False)
        self.gate = AttentionGate(width, coarse_width, stride) if plan.architecture == "attention" else None
        self.block = _block(plan, level, width * (skips + 1), ONE, plan.decoder_convolutions)

    def forward(self, skips: list[Tensor], coarse: Tensor) -> Tensor:
        if self.gate is not None:
            skips = [self.gate(skip, coarse) for skip in skips]
        return self.block(torch.cat([*skips, self.up(coarse)], 1))


class UNet(nn.Module):
    """Takes (batch, inputs, z, y, x), each size a multiple of the plan's total stride, to logits of the same size.

    Its layers are `encoder.<level>`, `decoder.<level>` and `head`; level 0 is the finest. UNet++ has
    `nested.<level>_<column>` between them.
    """

    def __init__(self, plan: NetworkPlan, inputs: int, classes: Sequence[ClassName]) -> None:
        super().__init__()
        self.plan = plan
        self.outputs = Outputs(tuple(classes), softmax=plan.output == "softmax")
        self.deepest = deepest = len(plan.widths) - 1
        dense = plan.architecture == "unetpp"
        self.encoder = nn.ModuleList(
            _encoder_level(plan, level, width) for level, width in enumerate((inputs, *plan.widths[:-1]))
        )
        self.nested = nn.ModuleDict(
            {
                f"{level}_{column}": DecoderNode(plan, level, column)
                for level in range(deepest if dense else 0)
                for column in range(1, deepest - level)
            }
        )
        self.decoder = nn.ModuleList(
            DecoderNode(plan, level, deepest - level if dense else 1) for level in range(deepest)
        )
        self.head = Head(plan.widths[0], self.outputs.count)
        with torch.no_grad():
            self.get_parameter("head.bias").copy_(self.outputs.starting_logits())

    def forward(self, images: Tensor) -> Tensor:
        rows: list[list[Tensor]] = []
        features = images.contiguous(memory_format=torch.channels_last_3d)
        for block in self.encoder:
            features = block(features)
            rows.append([features])
        for level in reversed(range(self.deepest)):
            for column in range(1, self.deepest - level if self.nested else 1):
                rows[level].append(self.nested[f"{level}_{column}"](rows[level], rows[level + 1][column - 1]))
            rows[level].append(self.decoder[level](rows[level], rows[level + 1][-1]))
            rows.pop()
        return enlarge(self.head(rows[0][-1]).float(), images.shape[2:]).contiguous()

    @property
    def input_kernels(self) -> list[str]:
        """The names of the weights that meet the input channels."""
        first = ("residual.0.0.0", "shortcut.0") if self.plan.architecture == "seresnet" else ("0.0",)
        return [f"encoder.0.{name}.weight" for name in first]

    def weights(self) -> dict[str, Array]:
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def load_weights(self, weights: Mapping[str, Array]) -> "UNet":
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return self

    def on(self, device: torch.device) -> "UNet":
        return self.to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]


def main_network(plan: Plan) -> UNet:
    return UNet(plan.network, len(plan.input_names), plan.classes)


def locator_network(plan: NetworkPlan) -> UNet:
    return UNet(plan, 1, ["gland"])

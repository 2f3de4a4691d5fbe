"""A network as an ONNX graph."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pcaunet.networks.unet import UNet

OPSET = 17
INPUT, OUTPUT = "inputs", "probabilities"
AXES = ("batch", "channel", "z", "y", "x")

# Other spellings of what the exporter lacks, or gets wrong for negative axes and free sizes.
_SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    Tensor.contiguous: lambda tensor, **_: tensor,
    Tensor.logaddexp: lambda a, b: a + functional.softplus(b - a),
    Tensor.movedim: lambda tensor, source, target: tensor.movedim(source % tensor.ndim, target % tensor.ndim),
    Tensor.unflatten: lambda tensor, axis, sizes: tensor.reshape(
        *tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :]
    ),
}


class _Respelled(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SPELLINGS.get(func, func)(*args, **(kwargs or {}))


class _Probabilities(nn.Module):
    def __init__(self, network: UNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        with _Respelled():
            return self.network.outputs.probabilities(self.network(inputs))


def onnx_graph(network: UNet, inputs: int) -> bytes:
    """From (batch, inputs, z, y, x) to (batch, class, z, y, x), for any batch and any multiple of the total stride."""
    import onnx

    example = torch.zeros(2, inputs, *(2 * stride for stride in network.plan.total_stride[::-1]))
    free = {axis: name for axis, name in enumerate(AXES) if name != "channel"}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # Tracing warns of each branch on a size. Ours compare sizes that the strides tie together, so none can turn.
        warnings.simplefilter("ignore")
        # The exporter built on torch.export takes tens of seconds a network, and writes source paths into the graph.
        torch.onnx.export(
            _Probabilities(network).eval(),
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: free, OUTPUT: free},
            opset_version=OPSET,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    # Tracing loses count of the channels where it reshapes.
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(network.outputs.classes)
    onnx.checker.check_model(graph, full_check=True)
    return graph.SerializeToString()

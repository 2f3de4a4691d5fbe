"""The options that ask for heat maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from pcaunet.inference.gradcam import GradCAM

LAYER_HELP = "encoder.N, decoder.N or last; level 0 is the finest. By default it follows from the model."
METHOD_HELP = "gradcam or hirescam. By default it follows from the model."

Gradcam = Annotated[bool, typer.Option("--gradcam", help="Write heat maps. Each --gradcam-... option implies it.")]
GradcamClass = Annotated[
    list[str] | None,
    typer.Option(
        "--gradcam-class",
        metavar="CLASS",
        help="gland, pz, tz or lesion. By default lesion where the model has it, else gland. Repeatable.",
    ),
]
GradcamLayer = Annotated[str | None, typer.Option("--gradcam-layer", metavar="LAYER", help=LAYER_HELP)]
GradcamVoxels = Annotated[
    str | None,
    typer.Option(
        "--gradcam-voxels",
        metavar="VOXELS",
        help="What to explain: predicted (default), a lesion's number, or a mask's path with {case} for the case's id.",
    ),
]
GradcamMethod = Annotated[str | None, typer.Option("--gradcam-method", metavar="METHOD", help=METHOD_HELP)]


def gradcam_hooks(
    gradcam: bool,
    class_names: Sequence[str] | None = None,
    layer: str | None = None,
    voxels: str | None = None,
    method: str | None = None,
) -> list["GradCAM"]:
    """One hook for each class asked for. A hook's `check` refuses a class or a layer that the model lacks."""
    if not (gradcam or class_names or layer or voxels or method):
        return []
    from pcaunet.inference.gradcam import GradCAM

    names: list[Any] = list(dict.fromkeys(name.lower() for name in class_names or ())) or [None]
    chosen: Any = "predicted" if (voxels or "predicted").lower() == "predicted" else voxels
    settings: dict[str, Any] = {"layer": layer and layer.lower(), "method": method and method.lower().replace("-", "")}
    return [GradCAM(name, voxels=int(chosen) if chosen.isdecimal() else chosen, **settings) for name in names]

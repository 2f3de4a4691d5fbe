"""A model's networks as ONNX files, with a description of what they take and give."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pcaunet import __version__
from pcaunet.errors import PcaunetError
from pcaunet.files import write_bytes, write_json
from pcaunet.model import Model
from pcaunet.networks.onnx_export import AXES, INPUT, OPSET, OUTPUT, onnx_graph
from pcaunet.networks.unet import locator_network, main_network
from pcaunet.plan import StagePlan

logger = logging.getLogger(__name__)


def export_onnx(model: Model | Path | str, output: Path | str) -> Path:
    """Writes fold_<name>/{locator,main}.onnx for each member, then networks.json, whose path it returns."""
    if find_spec("onnx") is None:
        raise PcaunetError("exporting needs ONNX. Install it with: pip install onnx")
    model = model if isinstance(model, Model) else Model.load(Path(model).expanduser())
    output, plan = Path(output).expanduser(), model.plan
    graphs, members = {}, []
    for member in model.members:
        files = {"main": f"fold_{member.record.fold}/main.onnx"}
        graphs[files["main"]] = main_network(plan).load_weights(member.weights("main")), len(plan.input_names)
        if plan.locator:
            files["locator"] = f"fold_{member.record.fold}/locator.onnx"
            graphs[files["locator"]] = locator_network(plan.locator.network).load_weights(member.weights("locator")), 1
        members.append({"fold": member.record.fold, "files": files, "population": member.record.population})
    # Whoever loads every graph in the folder would mix two models.
    if others := [path for path in output.glob("fold_*/*.onnx") if path.relative_to(output).as_posix() not in graphs]:
        raise PcaunetError(f"{others[0]} is from another model's export. Remove that export, or use another folder.")

    description = output / "networks.json"
    description.unlink(missing_ok=True)  # Written last: an export is whole once it exists.
    for name, (network, inputs) in graphs.items():
        write_bytes(output / name, onnx_graph(network, inputs))
    write_json(description, _describe(model) | {"members": members})
    logger.info("Wrote %d networks, described in %s", len(graphs), description)
    return description


def _describe(model: Model) -> dict[str, Any]:
    plan = model.plan
    networks = {"main": _describe_stage(plan, plan.input_names, plan.classes) | {"normalisation": plan.normalisation}}
    if plan.locator:
        networks["locator"] = _describe_stage(plan.locator, ["t2w"], ["gland"]) | {"normalisation": {"t2w": "local"}}
    return {
        "format_version": 1,
        "package_version": __version__,
        "model": model.identity,
        "simulated": model.simulated,
        "opset": OPSET,
        "input": INPUT,
        "output": OUTPUT,
        "axes": AXES,
        "networks": networks,
    }


def _describe_stage(stage: StagePlan, inputs: Sequence[str], classes: Sequence[str]) -> dict[str, Any]:
    return {
        "input_channels": inputs,
        "output_channels": classes,
        "spacing_zyx_mm": stage.spacing_mm[::-1],
        "size_multiple_zyx": stage.network.total_stride[::-1],
        "patch_zyx": stage.patch_size[::-1],
        "needs_patch_size": stage.network.pools_globally,
    }

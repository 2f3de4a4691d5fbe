"""pcaunet_explain"""

from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli import reading
from pcaunet.cli.gradcam_options import LAYER_HELP, METHOD_HELP, gradcam_hooks
from pcaunet.cli.options import Cohort, Device, ModelFolder
from pcaunet.cli.shell import command


def explain(
    cohort: Cohort,
    model: ModelFolder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the report.")],
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--class", metavar="CLASS", help="gland, pz, tz or lesion. By default gland and lesion. Repeatable."
        ),
    ] = None,
    layer: Annotated[str | None, typer.Option("--layer", metavar="LAYER", help=LAYER_HELP)] = None,
    method: Annotated[str | None, typer.Option("--method", metavar="METHOD", help=METHOD_HELP)] = None,
    max_cases: Annotated[int | None, typer.Option(min=1, help="Take only the cohort's first cases.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random weights, maps and shifts.")] = 0,
    device: Device = "auto",
    labels_by_index: reading.LabelsByIndex = False,
    labels_by_position: reading.LabelsByPosition = False,
    adc_unit: reading.AdcUnit = None,
    structures: reading.Structures = None,
    series: reading.Series = None,
) -> int:
    """Test a model's heat maps: IoU with each reference, randomisation of its layers, and deletion of voxels."""
    from pcaunet.workflows.explain import explain_model

    hooks = gradcam_hooks(True, classes, layer, method=method)
    result = explain_model(
        cohort,
        model,
        output,
        classes=[hook.class_name for hook in hooks if hook.class_name],
        layer=hooks[0].layer,
        method=hooks[0].method,
        max_cases=max_cases,
        seed=seed,
        device=device,
        options=reading.read_options(labels_by_index, labels_by_position, adc_unit, structures, series),
    )
    return int(bool(result.failures))


app = command(explain)

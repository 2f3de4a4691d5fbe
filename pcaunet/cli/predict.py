from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli import gradcam_options as heat
from pcaunet.cli import reading
from pcaunet.cli.options import Cohort, Device
from pcaunet.cli.shell import command
from pcaunet.errors import PcaunetError


def predict(
    cohort: Cohort,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The folder for the results.")],
    models: Annotated[
        list[Path] | None,
        typer.Option(
            "-m",
            "--model",
            metavar="MODEL ...",
            help="A trained model's folder; several vote together. The default, 'bundled', outlines gland and zones.",
        ),
    ] = None,
    masks_only: Annotated[bool, typer.Option("--masks-only", help="Write no pages and no probability maps.")] = False,
    dicom: Annotated[
        list[str] | None, typer.Option(metavar="KIND ...", help="Also write DICOM objects: seg, rtstruct or both.")
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Predict the I-th of N parts. The last to end merges the tables.")
    ] = None,
    device: Device = "auto",
    gradcam: heat.Gradcam = False,
    gradcam_classes: heat.GradcamClass = None,
    gradcam_layer: heat.GradcamLayer = None,
    gradcam_voxels: heat.GradcamVoxels = None,
    gradcam_method: heat.GradcamMethod = None,
    adc_unit: reading.AdcUnit = None,
    series: reading.Series = None,
) -> int:
    """Segment every case of a cohort, and write masks, tables and pages. Run it again to continue."""
    from pcaunet.model import BUNDLED
    from pcaunet.reporting.case_files import DICOM_KINDS
    from pcaunet.workflows.predict import predict_cohort

    # An option takes one word; the further words of -m and --dicom arrive together.
    kinds = [word for word in more or () if dicom and word.lower() in DICOM_KINDS]
    folders = [Path(word) for word in more or () if word not in kinds]
    if stray := [folder for folder in folders if not (models and (folder.is_dir() or folder == Path(BUNDLED)))]:
        raise PcaunetError(f"'{stray[0]}' is neither a model's folder after -m, nor seg or rtstruct after --dicom.")
    predicted = predict_cohort(
        cohort,
        output,
        [*(models or ()), *folders],
        hooks=heat.gradcam_hooks(gradcam, gradcam_classes, gradcam_layer, gradcam_voxels, gradcam_method),
        dicom=[*(dicom or ()), *kinds],
        masks_only=masks_only,
        shard=shard,
        device=device,
        options=reading.read_options(adc_unit=adc_unit, series=series),
    )
    return int(bool(predicted.failures))


app = command(predict)

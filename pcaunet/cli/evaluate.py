"""pcaunet_evaluate"""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from pcaunet.cli.reading import LabelsByIndex, LabelsByPosition, Structures, read_options
from pcaunet.cli.shell import command

if TYPE_CHECKING:
    from pcaunet.evaluation.prediction_folder import Output
    from pcaunet.geometry import Volume


class Flat(StrEnum):
    detection_map = "detection_map"
    probability = "probability"
    lesions = "lesions"
    gland = "gland"
    zones = "zones"


def evaluate(
    predictions: Annotated[Path, typer.Option("-i", "--input", metavar="OUT", help="The folder of predictions.")],
    reference: Annotated[Path, typer.Option("-r", "--reference", metavar="COHORT", help="Labels; no scans needed.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="[default: OUT/evaluation]")
    ] = None,
    against: Annotated[Path | None, typer.Option(metavar="OUT", help="A second run, for a paired comparison.")] = None,
    flat: Annotated[
        Flat | None,
        typer.Option(help="What <case>.nii.gz files hold. By default detection maps; glands if no lesion is labelled."),
    ] = None,
    lesion_values: Annotated[
        str | None, typer.Option(metavar="2,3,4,5", help="The label values that count as lesion. By default all but 0.")
    ] = None,
    bootstraps: Annotated[int, typer.Option(help="Resamples of the patients.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Of the resamples.")] = 0,
    labels_by_index: LabelsByIndex = False,
    labels_by_position: LabelsByPosition = False,
    structures: Structures = None,
) -> int:
    """Score predictions against a cohort's labels: overlap, surface distance, AUROC, AP and FROC, with intervals."""
    from pcaunet.evaluation.evaluate import evaluate_predictions

    options = read_options(labels_by_index, labels_by_position, structures=structures)
    if lesion_values:
        values = lesion_values.strip("[]").replace(",", " ").split()
        options = options.parse(options.model_dump() | {"lesion_values": values}, "the command line")
    probabilities = flat is Flat.probability
    result = evaluate_predictions(
        predictions,
        reference,
        output,
        against=against,
        options=options,
        flat=cast("Output | None", None if probabilities or flat is None else flat.value),
        to_detection_map=_detection_map if probabilities else None,
        bootstraps=bootstraps,
        seed=seed,
    )
    return int(bool(result.failures or (result.against and result.against.failures)))


def _detection_map(probability: "Volume") -> "Volume":
    from pcaunet.inference.lesions import detect
    from pcaunet.plan import DetectionPlan

    return detect(probability, DetectionPlan(), None).detection_map


app = command(evaluate)

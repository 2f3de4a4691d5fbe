"""A prediction as DICOM objects that attach to the T2W series it was made from."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np

from pcaunet.cohort.case import Case
from pcaunet.errors import CaseError
from pcaunet.files import atomic
from pcaunet.geometry import Grid
from pcaunet.prediction import Prediction
from pcaunet.preprocessing.sources import t2w_image
from pcaunet.reporting import dicom_objects as objects
from pcaunet.reporting import dicom_rtstruct, dicom_seg
from pcaunet.reporting.dicom_objects import Origin, SourceSeries, Structure
from pcaunet.scan import PZ, TZ

DicomKind = Literal["seg", "rtstruct"]
_BUILDERS = {"seg": dicom_seg.build, "rtstruct": dicom_rtstruct.build}


def write_dicom(
    prediction: Prediction,
    case: Case,
    kinds: Collection[DicomKind],
    folder: Path,
    *,
    model_identity: str,
    simulated: bool,
) -> list[Path]:
    """Writes seg.dcm and rtstruct.dcm, as `kinds` asks. `simulated` is whether the model saw simulated scans."""
    if not kinds:
        return []
    image = t2w_image(case)
    if image is None or image.stack is None:
        raise CaseError(
            "SEG and RTSTRUCT must refer to a DICOM series, but this case's T2W is an image file",
            "Give the case's DICOM study in its place, or leave out --dicom.",
            image.path if image else None,
        )
    source = SourceSeries.read(image.stack)
    if not source.grid.canonical().matches(prediction.scan.t2w.grid.canonical()):
        raise CaseError("the T2W series is not the one that was predicted on", "Predict the case again.", image.path)
    structures, origin = _structures(prediction, source.grid), Origin(model_identity, simulated)
    paths = []
    for kind in sorted(set(kinds), reverse=True):
        try:
            dataset = _BUILDERS[kind](structures, source, origin)
        except (AttributeError, ValueError) as error:
            detail = error if isinstance(error, AttributeError) else "one of their values is not valid"
            cause = f"the T2W's headers do not allow a valid {kind.upper()}: {detail}"
            raise CaseError(cause, "Export the series with all standard attributes.", image.path) from error
        paths.append(folder / f"{kind}.dcm")
        with atomic(paths[-1]) as partial:
            dataset.save_as(partial, enforce_file_format=True)
    return paths


def _structures(prediction: Prediction, grid: Grid) -> list[Structure]:
    found = []
    if prediction.gland:
        gland = prediction.gland.resampled(grid, "nearest").array
        found.append(Structure("Prostate", objects.PROSTATE, (255, 214, 10), gland != 0))
    if prediction.zones:
        zones = prediction.zones.resampled(grid, "nearest").array
        found.append(Structure("Peripheral zone", objects.PERIPHERAL_ZONE, (64, 200, 224), zones == PZ))
        found.append(Structure("Transition zone", objects.TRANSITION_ZONE, (48, 209, 88), zones == TZ))
    if detection := prediction.detection:
        numbers = detection.candidates.resampled(grid, "nearest").array
        for number, score in enumerate(detection.scores[: detection.lesion_count], start=1):
            note = f"{'Calibrated' if detection.calibrated else 'Uncalibrated'} score {score:.2f}."
            found.append(Structure(f"Lesion {number}", objects.LESION, (255, 69, 58), numbers == number, note))
    # Both objects need at least one structure.
    empty = np.zeros(grid.shape_zyx, bool)
    return found or [Structure("Lesion", objects.LESION, (255, 69, 58), empty, "No lesion was found.")]

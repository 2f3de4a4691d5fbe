"""A folder of predictions against a reference cohort."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pcaunet.cohort.case import Case, ReadOptions, is_dicom
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_header
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.evaluation.prediction_folder import OUTPUTS, Output, PredictionFolder
from pcaunet.evaluation.scoring import CaseScore, Evaluation, score_case, score_failure, summarise
from pcaunet.evaluation.summary import summary_lines
from pcaunet.geometry import Grid, Volume
from pcaunet.parallel import in_threads
from pcaunet.scan import Labels

logger = logging.getLogger(__name__)

MOST_BOOTSTRAPS = 10_000
_LABELS_FOR = {
    "gland": {"gland", "zones"},
    "zones": {"gland", "zones"},
    "lesions": {"lesion"},
    "detection_map": {"lesion"},
}


def evaluate_predictions(
    predictions: Path | str,
    reference: Path | str,
    output: Path | str | None = None,
    *,
    against: Path | str | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    flat: Output | None = None,
    to_detection_map: Callable[[Volume], Volume] | None = None,
    bootstraps: int = 1000,
    seed: int = 0,
    plots: bool = True,
) -> Evaluation:
    """Scores every case of the reference and writes the result to `output`, by default <predictions>/evaluation.

    `against` is a second folder of predictions, for a paired comparison. `flat` says what <case>.nii.gz files hold:
    by default detection maps, or glands where the reference says nothing of lesions. With `to_detection_map`
    they are probability maps, and that function finds their candidates.
    """
    if not 0 <= bootstraps <= MOST_BOOTSTRAPS:
        raise PcaunetError(f"{bootstraps} bootstraps are outside 0 to {MOST_BOOTSTRAPS}. The default is 1000.")
    cases = find_cases(Path(reference), options)
    labelled = {kind for case in cases for kind in _label_kinds(case)}
    if not labelled:
        problem = next((f" Case {case.case_id}: {case.problem}" for case in cases if case.problem), "")
        raise PcaunetError(f"{reference} has no labels. Give a cohort with gland, zones, lesion or cspca.{problem}")
    flat = flat or ("detection_map" if "lesion" in labelled or to_detection_map else "gland")
    case_ids = {case.case_id for case in cases}
    folders = [
        PredictionFolder.open(Path(path).expanduser(), case_ids, flat, to_detection_map)
        for path in (predictions, against)
        if path is not None
    ]
    result, *others = (_evaluate(folder, cases, labelled, bootstraps, seed) for folder in folders)
    result = replace(result, against=others[0]) if others else result
    output = folders[0].path / "evaluation" if output is None else Path(output).expanduser()
    result.save(output, plots=plots)
    for folder, run in zip(folders, (result, *others), strict=True):
        for case_id, failure in run.failures.items():
            logger.error("case %s%s: %s", case_id, f" in {folder.path}" if others else "", failure)
    logger.info("%s\nWrote %s", "\n".join(summary_lines(result)), output / "metrics.json")
    return result


def _label_kinds(case: Case) -> set[str]:
    kinds = {key.partition(":")[0] for key in case.labels} | ({"lesion"} if case.cspca is not None else set())
    return kinds | {"gland", "zones", "lesion"} if case.dicom and case.dicom.label_files() else kinds


def _evaluate(
    folder: PredictionFolder, cases: Sequence[Case], labelled: set[str], bootstraps: int, seed: int
) -> Evaluation:
    present = {output for case in cases for output in folder.files.get(case.case_id, ())}
    outputs = [output for output in OUTPUTS if output in present and _LABELS_FOR[output] & labelled]
    if not outputs:
        raise PcaunetError(
            f"{folder.path} holds {', '.join(sorted(present))}, but the reference labels only "
            f"{', '.join(sorted(labelled))}. Give a reference for what was predicted."
        )
    scores = list(in_threads(partial(_score, folder, outputs), cases, "Scoring"))
    notes = []
    if folder.flat:
        held = next(name for named in folder.files.values() for name in named if folder.flat & {*named[name]})
        notes.append(
            f"Each <case> file was read as: {'probability' if folder.to_detection_map else held} (see --flat)."
        )
    if values := cases[0].options.lesion_values:
        notes.append(f"Only the values {', '.join(map(str, values))} of the lesion masks count as lesion.")
    doubts = {
        "predictions have no case in the reference": sorted(folder.files.keys() - {case.case_id for case in cases}),
        "cases have no label to score against": [
            score.case_id for score in scores if not (score.overlaps or score.positive or score.failure)
        ],
        "cases have warnings in case_metrics.csv": [score.case_id for score in scores if score.warnings],
    }
    notes += [f"{len(found)} {doubt}, such as {found[0]}." for doubt, found in doubts.items() if found]
    return summarise(scores, bootstraps=bootstraps, seed=seed, warnings=notes)


def _score(folder: PredictionFolder, outputs: Sequence[str], case: Case) -> CaseScore:
    needed = {kind for output in outputs for kind in _LABELS_FOR[output]}
    sources = {key: source for key, source in case.labels.items() if key.partition(":")[0] in needed}
    case = case.model_copy(update={"labels": sources})
    record = {}
    try:
        record = folder.record(case.case_id)
        volumes = folder.read(case.case_id, outputs, record)
        own_grid = volumes[outputs[0]].grid
        # What pcaunet_predict wrote lies on the T2W's grid, where the labels belong.
        grid = own_grid if record else _common_grid(own_grid, case)
        labels = read_labels(case, grid)
        if grid is not own_grid:
            labels = replace(labels, warnings=(*labels.warnings, "prediction and reference were matched by position"))
        placed: dict[str, Any] = {name: volume.resampled(grid, "nearest") for name, volume in volumes.items()}
        score = score_case(case.case_id, case.patient, labels, case.cspca, **placed)
    except CaseError as error:
        labels = Labels()
        with suppress(CaseError):  # The fault may be the reference's own.
            labels = read_labels(case, None)
        if error.file:
            logger.warning("case %s: the fault is in %s.", case.case_id, error.file)
        score = score_failure(case.case_id, case.patient, labels, case.cspca, case.stored_message(error))
    simulated = case.simulated or bool(record.get("simulated"))
    return score.model_copy(update={"simulated": simulated, "seen_in_training": bool(record.get("seen_in_training"))})


def _common_grid(predicted: Grid, case: Case) -> Grid:
    """The finer of the two, widened to hold the other, so that neither a lesion nor a false positive is cut away."""
    grids = [read_header(source).grid for source in case.labels.values() if not is_dicom(source.path)]
    labelled = max(grids, key=lambda grid: np.prod(grid.extent_mm), default=predicted)
    # Placing the labels settles, or asks about, a header that differs.
    if labelled.size_xyz == predicted.size_xyz or labelled.canonical().matches(predicted.canonical()):
        return predicted
    fine, coarse = sorted((predicted, labelled), key=lambda grid: grid.voxel_ml)
    if not np.diff(fine.box_over(coarse)).all():
        raise CaseError("the prediction and its reference lie apart", "Give the prediction its scan's header.")
    corners = fine.index_zyx(coarse.corners_mm) + 0.5
    start, stop = np.minimum(corners.min(0).round(), 0), np.maximum(corners.max(0).round(), fine.shape_zyx)
    return fine.cropped(np.transpose([start, stop]).astype(int).tolist())

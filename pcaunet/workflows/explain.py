"""pcaunet_explain."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pcaunet.cohort.case import Case, ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import write_image
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.evaluation.heat_maps import (
    THRESHOLDS,
    CaseExplanation,
    Explanation,
    Measurement,
    iou_curve,
    score_lost,
    similarity,
)
from pcaunet.files import exclusive
from pcaunet.geometry import Array, Volume
from pcaunet.inference.attribution import Method, Probe
from pcaunet.inference.gradcam import GradCAM
from pcaunet.inference.predictor import ModelLike, Predictor
from pcaunet.inference.sanity import DELETED, Trial
from pcaunet.inference.voxel_sets import voxel_parts
from pcaunet.plan import ClassName
from pcaunet.preprocessing.cache import input_key, with_lesion_values
from pcaunet.reporting.explanation import summary_lines, write_explanation_page
from pcaunet.reporting.explanation_plots import case_folder, save_strip
from pcaunet.scan import Labels

log = logging.getLogger(__name__)
Row = tuple[str, str, str, float]
"""A measurement without its class."""


def explain_model(
    cohort: Path | str,
    model: ModelLike,
    output: Path | str,
    *,
    classes: Sequence[ClassName] = (),
    layer: str | None = None,
    method: Method | None = None,
    max_cases: int | None = None,
    seed: int = 0,
    device: str = "auto",
    options: ReadOptions | None = None,
) -> Explanation:
    """Tests the model's heat maps on a cohort, by default those of the gland and the lesion. Only IoU needs labels."""
    if seed < 0 or (max_cases is not None and max_cases < 1):
        raise PcaunetError("the seed cannot be negative, nor the number of cases below 1. Correct it.")
    predictor, output = Predictor(model, device=device), Path(output)
    (loaded,) = predictor.models
    names = classes or [name for name in loaded.plan.classes if name in ("gland", "lesion")]
    hooks = {hook.check([loaded.plan]): hook for hook in (GradCAM(name, layer, method=method) for name in names)}
    cases = find_cases(Path(cohort), options or ReadOptions())[:max_cases]
    if (output / "metrics.json").exists() and not (output / "measurements.csv").exists():
        raise PcaunetError(f"{output} holds another command's metrics.json. Give a folder of its own with -o.")
    settings = {**hooks[names[0]].describe([loaded.plan]), "members": len(loaded.members), "seed": seed}
    explainer = _Explainer(predictor, hooks, seed, output)
    with exclusive(output):
        done = [explainer.explain(case) for case in tqdm(cases, "Explaining", unit="case", leave=False, disable=None)]
        result = Explanation(done, settings, loaded.simulated)
        result.save(output)
        write_explanation_page(output, result)
    log.info("%s\nSee %s.", "\n".join(summary_lines(result)), output / "report.html")
    return result


@dataclass(frozen=True)
class _Explainer:
    predictor: Predictor
    hooks: Mapping[ClassName, GradCAM]
    seed: int
    output: Path

    def explain(self, case: Case) -> CaseExplanation:
        """Takes an earlier result where nothing has changed."""
        (model,) = self.predictor.models
        case = with_lesion_values(case, case.options.lesion_values or model.plan.lesion_values)
        folder = case_folder(self.output, case.case_id)
        record, key = folder / "explanation.json", input_key(case, model.identity, self.hooks, self.seed)
        with suppress(FileNotFoundError, PcaunetError):
            if (earlier := CaseExplanation.load(record)).key == key:
                return earlier
        for stale in (record, *folder.glob("gradcam_*")):
            stale.unlink(missing_ok=True)
        try:
            result = self._measure(case, folder, key)
        except CaseError as error:
            log.error("%s", error.describe(case.case_id))
            return CaseExplanation(case_id=case.case_id, patient=case.patient, failure=str(error))
        result.save(record)
        return result

    def _measure(self, case: Case, folder: Path, key: str) -> CaseExplanation:
        scan = self.predictor.load(case)
        labels = read_labels(case, scan.t2w.grid)
        prediction, runs = self.predictor.predict_with_runs(scan)
        # From the scan, so that a case's result does not depend on the cohort around it.
        seed = self.seed + int(scan.scan_hash[:6], 16)
        measurements, warnings = [], [*scan.warnings, *labels.warnings, *prediction.warnings]
        for class_name, hook in self.hooks.items():
            added = hook(prediction, runs)
            ((name, heat),) = added.maps.items()
            write_image(prediction.on_t2w(heat), folder / f"{name}.nii.gz")
            warnings += [*added.warnings, *added.remarks]
            parts, references = voxel_parts("predicted", class_name, prediction), _references(labels, class_name)
            rows = list(_localisation(heat, parts, references))
            if parts:
                trial = Trial(hook, [Probe.of(run, class_name) for run in runs], parts, seed)
                rows += [*_randomisation(trial, references, folder / f"{name}.png"), *_deletion(trial)]
            shares = added.notes[name]["input_shares"]
            rows += [
                ("input_share", channel, part, shares[part][channel]) for part in shares for channel in shares[part]
            ]
            measurements += [Measurement(class_name, *row) for row in rows]
        return CaseExplanation(
            case_id=case.case_id,
            patient=case.patient,
            key=key,
            measurements=tuple(measurements),
            warnings=tuple(warnings),
            seen_in_training=self.predictor.has_seen(scan),
            simulated=case.simulated,
        )


def _references(labels: Labels, class_name: ClassName) -> dict[str, Volume]:
    """Those of the class that are not empty."""
    masks = labels.by_class() | {f"lesion:{name}": mask for name, mask in labels.other_lesions.items()}
    return {name: mask for name, mask in masks.items() if name.partition(":")[0] == class_name and mask.array.any()}


def _localisation(heat: Volume, parts: Mapping[str, Volume], references: Mapping[str, Volume]) -> Iterator[Row]:
    explained = np.zeros(heat.grid.shape_zyx, bool)
    for part in parts.values():
        explained |= part.array

    def holds_peak(mask: Array) -> float:
        return float(heat.array.any() and mask.flat[heat.array.argmax()] != 0)

    if parts:
        yield "peak", "predicted", "inside", holds_peak(explained)
    for name, reference in references.items():
        mask = reference.resampled(heat.grid, "nearest").array
        missed = int(np.count_nonzero(reference.array) - np.count_nonzero(mask))
        if parts:
            yield "peak", name, "inside", holds_peak(mask)
        for delta, iou in zip(THRESHOLDS, iou_curve(heat.array, mask, missed), strict=True):
            yield "iou", name, f"{delta:.2f}", iou
        yield "mask_iou", name, "predicted", iou_curve(explained.astype(np.float32), mask, missed)[0]


def _randomisation(trial: Trial, references: Mapping[str, Volume], picture: Path) -> Iterator[Row]:
    for measure, value in similarity(trial.heat, trial.heat).items():
        yield from ((measure, kind, "none", value) for kind in ("cumulative", "independent"))
    cascade = {}
    for kind, layer, heat in trial.randomised_maps():
        yield from ((measure, kind, layer, value) for measure, value in similarity(trial.heat, heat).items())
        if kind == "cumulative":
            cascade[layer] = heat
    outlines = {
        name: np.any([mask.resampled(trial.grid, "nearest").array for mask in masks.values()], 0)
        for name, masks in (("predicted", trial.parts), ("reference", references))
        if masks
    }
    save_strip(picture, trial.probes[0].run.inputs[0], outlines, trial.heat, trial.logit_map, cascade)


def _deletion(trial: Trial) -> Iterator[Row]:
    curves = trial.deletion_curves()
    lost = {name: score_lost(curve, DELETED) for name, curve in curves.items()}
    for name, curve in curves.items():
        yield from (("deletion", name, f"{share:g}", score) for share, score in zip((0, *DELETED), curve, strict=True))
        yield "score_lost", name, "mean", lost[name]
        if name != "heat_map":
            yield "score_lost", name, "lead", lost["heat_map"] - lost[name]
            yield "score_lost", name, "beaten", float(lost["heat_map"] > lost[name])

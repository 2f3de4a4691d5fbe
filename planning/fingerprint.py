"""Reading a whole cohort once: what it looks like, and what is wrong with it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcaunet.cohort.case import Case
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError
from pcaunet.fingerprint import CaseFingerprint, CohortSummary, Fingerprint, Spread, measures
from pcaunet.parallel import in_threads
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.cache import input_key
from pcaunet.preprocessing.loading import load_scan
from pcaunet.preprocessing.measuring import lesion_reach_mm, measure_scan
from pcaunet.scan import Channel, Labels

_OUTLIER_DEVIATIONS = 4.0
_SIZE_MEASURES = ("_in_plane_mm", "_slice_mm", "gland_ml", "adc_median", "high_b")


@dataclass(frozen=True)
class Survey:
    measured: list[CaseFingerprint]
    problems: dict[str, list[str]]
    """By case id."""


def survey_cohort(
    cases: Sequence[Case], channels: Sequence[Channel], diffusion: DiffusionPlan, cache: Path | None = None
) -> Survey:
    def survey(case: Case) -> CaseFingerprint | list[str]:
        path = cache and cache / f"{input_key(case, channels, diffusion)}.json"
        if path and (stored := CaseFingerprint.load_if_whole(path)):
            return stored
        result = _measure(case, channels, diffusion)
        if path and isinstance(result, CaseFingerprint):
            result.save(path)
        return result

    results = list(in_threads(survey, cases, "reading"))
    return Survey(
        [result for result in results if isinstance(result, CaseFingerprint)],
        {case.case_id: result for case, result in zip(cases, results, strict=True) if isinstance(result, list)},
    )


def _measure(case: Case, channels: Sequence[Channel], diffusion: DiffusionPlan) -> CaseFingerprint | list[str]:
    """Each channel and each label is tried even when another fails, so that one pass finds every problem."""
    problems: list[CaseError] = []
    scan, labels = None, Labels()
    try:
        scan = load_scan(case, channels, diffusion)
    except CaseError as error:
        problems.append(error)
        for channel in channels if len(channels) > 1 else ():
            try:
                scan = load_scan(case, [channel], diffusion)
            except CaseError as other:
                problems.append(other)
    grid = scan.t2w.grid if scan else None
    try:
        labels = read_labels(case, grid)
        if not labels.by_class() and case.cspca is None:
            remedy = "Give it a gland, zones or lesion mask, or cspca = 0 for a negative."
            problems.append(CaseError("it has no labels", remedy))
    except CaseError as error:
        problems.append(error)
        for name, source in case.labels.items():
            try:
                read_labels(case.model_copy(update={"labels": {name: source}}), grid)
            except CaseError as other:
                problems.append(other)
    if problems or scan is None:
        return list(dict.fromkeys(problem.describe(case.case_id) for problem in problems))

    volumes_ml = {name: mask.volume_ml for name, mask in labels.by_class().items()}
    return measure_scan(scan, labels.gland).model_copy(
        update={
            "patient": case.patient,
            "volumes_ml": volumes_ml,
            "positive": volumes_ml["lesion"] > 0 if "lesion" in volumes_ml else case.cspca,
            "lesion_values": labels.lesion_values,
            "lesion_reach_mm": lesion_reach_mm(labels),
            "simulated": case.simulated,
            "warnings": (*scan.warnings, *labels.warnings),
        }
    )


def make_fingerprint(cases: Sequence[CaseFingerprint], left_out: dict[str, list[str]]) -> Fingerprint:
    by_measure: dict[str, dict[str, float]] = defaultdict(dict)
    for case in cases:
        for name, value in measures(case).items():
            by_measure[name][case.case_id] = value
    labelled = Counter(name for case in cases for name in case.volumes_ml)
    summary = CohortSummary(
        cases=len(cases),
        patients=len({case.patient for case in cases}),
        simulated=any(case.simulated for case in cases),
        labelled=labelled,
        positives=sum(bool(case.positive) for case in cases),
        background_per_voxel={name: ratio for name in labelled if (ratio := _background_per_voxel(cases, name))},
        spreads={name: _spread(list(values.values())) for name, values in by_measure.items()},
    )
    return Fingerprint(summary=summary, outliers=_outliers(cases, by_measure), left_out=left_out, cases=tuple(cases))


def _spread(values: Sequence[float]) -> Spread:
    low, p05, median, p95, high = np.percentile(values, [0, 5, 50, 95, 100])
    return Spread(low=low, p05=p05, median=median, p95=p95, high=high)


def _background_per_voxel(cases: Sequence[CaseFingerprint], name: str) -> float | None:
    labelled = [case for case in cases if name in case.volumes_ml]
    class_ml = sum(case.volumes_ml[name] for case in labelled)
    scans_ml = sum(float(np.prod(np.multiply(case.size_xyz, case.spacing_mm["t2w"]))) / 1000 for case in labelled)
    return scans_ml / class_ml - 1 if class_ml else None


def _outliers(cases: Sequence[CaseFingerprint], by_measure: dict[str, dict[str, float]]) -> dict[str, tuple[str, ...]]:
    reasons = {case.case_id: list(case.warnings) for case in cases}
    for name, by_case in by_measure.items():
        values = np.array(list(by_case.values()))
        # Sizes are compared by ratio, positions by distance. The floors keep a uniform cohort from flagging trifles.
        if name.endswith(_SIZE_MEASURES) or name.startswith("field_of_view"):
            scores, floor = np.log(np.maximum(values, 1e-3)), 0.15
        elif name.startswith(("gland_offset", "lesion_reach")):
            scores, floor = values, 6.0
        else:
            continue
        deviations = np.abs(scores - np.median(scores))
        limit = _OUTLIER_DEVIATIONS * max(1.4826 * float(np.median(deviations)), floor)
        for (case_id, value), deviation in zip(by_case.items(), deviations, strict=True):
            if deviation > limit:
                reasons[case_id].append(f"{name} is {value:.3g}; the cohort's median is {np.median(values):.3g}")
    copies = Counter(case.scan_hash for case in cases)
    for case in cases:
        if copies[case.scan_hash] > 1:
            reasons[case.case_id].append("another case has the same T2W; they share a fold")
    return {case_id: tuple(found) for case_id, found in reasons.items() if found}

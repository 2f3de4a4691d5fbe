"""A set of cases' figures, on the set itself (row 0) and on bootstrap resamples of its patients (the other rows)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pcaunet.evaluation.case_score import CaseScore
from pcaunet.evaluation.curves import diagnosis, localisation
from pcaunet.geometry import Array

Samples = dict[str, dict[str, Array]]
"""By group and name, as in metrics.json. NaN where a figure is undefined."""
OVERLAP_FIGURES = (
    "dice", "hd95_mm", "surface_distance_mm", "volume_error_ml", "volume_error_percent", "volume_bias_ml",
)  # fmt: skip


def resample_patients(patients: Sequence[str], bootstraps: int, seed: int) -> Array:
    """How often each case is drawn. Runs on the same patients get the same draws, which pairs them."""
    names, patient_of_case = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(seed).multinomial(len(names), np.full(len(names), 1 / len(names)), bootstraps)
    return np.vstack([np.ones(len(names)), draws])[:, patient_of_case]


def detection_group(reference: str) -> str:
    return reference.replace("lesion", "detection", 1)


def predicted_classes(scores: Sequence[CaseScore]) -> list[str]:
    """A failed case is scored on every class, but counts only for those that the run predicts."""
    outputs = {output for score in scores for output in score.outputs}
    sources = {"gland": {"gland", "zones"}, "pz": {"zones"}, "tz": {"zones"}, "lesion": {"lesions", "detection_map"}}
    names = sorted({name for score in scores for name in score.overlaps})
    return [
        name
        for kind, needed in sources.items()
        for name in names
        if name.partition(":")[0] == kind and (needed & outputs or not outputs)
    ]


def sample_figures(scores: Sequence[CaseScore], weights: Array) -> Samples:
    samples: Samples = {}
    for name in predicted_classes(scores):
        overlaps = {case: score.overlaps[name] for case, score in enumerate(scores) if name in score.overlaps}
        for figure in OVERLAP_FIGURES:
            values = {case: getattr(overlap, figure) for case, overlap in overlaps.items()}
            samples.setdefault(figure, {})[name] = _mean(values, weights)
    if any(score.case_score is not None for score in scores):
        for reference in sorted({reference for score in scores for reference in score.positive}):
            samples[detection_group(reference)] = _detection(scores, reference, weights)
    return samples


def _detection(scores: Sequence[CaseScore], reference: str, weights: Array) -> dict[str, Array]:
    ranked = {}
    for case, score in enumerate(scores):
        if (positive := score.positive.get(reference)) is not None:
            # A score of 0 would reward a failure on a negative, so a failure takes the worst rank either way.
            worst = -np.inf if positive else np.inf
            ranked[case] = (worst if score.case_score is None else score.case_score, positive)
    matches = {case: score.matches[reference] for case, score in enumerate(scores) if reference in score.matches}
    figures = diagnosis(ranked, weights) | localisation(matches, weights)
    figures["score"] = (figures["auroc"] + figures["ap"]) / 2
    if any("lesions" in score.outputs for score in scores):
        figures |= _operating_point(scores, reference, weights)
    return figures


def _operating_point(scores: Sequence[CaseScore], reference: str, weights: Array) -> dict[str, Array]:
    shown = {case: score.reported[reference] for case, score in enumerate(scores) if reference in score.reported}
    right: dict[bool, dict[int, float]] = {True: {}, False: {}}
    for case, score in enumerate(scores):
        if (positive := score.positive.get(reference)) is not None:
            right[positive][case] = score.lesion_count is not None and bool(score.lesion_count) == positive
    found = _mean({case: len(matches.hits) for case, matches in shown.items()}, weights)
    present = _mean({case: matches.lesion_count for case, matches in shown.items()}, weights)
    return {
        "lesion_sensitivity": _ratio(found, present),
        "false_positives_per_case": _mean({case: len(own.false_positives) for case, own in shown.items()}, weights),
        "case_sensitivity": _mean(right[True], weights),
        "case_specificity": _mean(right[False], weights),
    }


def _mean(values: Mapping[int, float], weights: Array) -> Array:
    own = weights[:, list(values)]
    means = _ratio(own @ list(values.values()), own.sum(axis=1))
    if (own == own[:, :1]).all():  # One patient gives a value, but an interval of no width would be a false claim.
        means[1:] = np.nan
    return means


def _ratio(above: Array, below: Array) -> Array:
    return np.divide(above, below, out=np.full(len(below), np.nan), where=below > 0)


def defined_resamples(samples: Array) -> Array:
    """Those that drew the cases that the figure needs, such as a positive and a negative."""
    return samples[1:][~np.isnan(samples[1:]).any(axis=tuple(range(1, samples.ndim)))]


def interval(samples: Array) -> dict[str, Any]:
    """The figure, its 95% percentile interval, and Saha et al.'s twice the standard deviation."""
    resamples = defined_resamples(samples)
    if np.isnan(samples[0]) or len(resamples) < 2:
        return {"value": None if np.isnan(samples[0]) else float(samples[0]), "low": None, "high": None, "two_sd": None}
    low, high = np.percentile(resamples, [2.5, 97.5]).tolist()
    return {"value": float(samples[0]), "low": low, "high": high, "two_sd": float(2 * resamples.std(ddof=1))}


def difference(samples: Array, other: Array) -> dict[str, Any]:
    """Paired, with the two-sided bootstrap p-value of no difference."""
    gaps = samples - other
    resamples = defined_resamples(gaps)
    rarer = min(np.count_nonzero(resamples <= 0), np.count_nonzero(resamples >= 0))
    return interval(gaps) | {"p": min(1.0, 2 * (rarer + 1) / (len(resamples) + 1)) if len(resamples) else None}

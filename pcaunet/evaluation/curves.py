"""ROC, precision-recall and FROC curves of a weighted set of cases. A bootstrap resample is one set of weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from pcaunet.evaluation.matching import Matches
from pcaunet.geometry import Array

PARTIAL_AREA_RANGE = (0.1, 10.0)
"""False positives a case, as in Saha et al."""
CURVE_AXES = {
    "roc": np.linspace(0, 1, 501),
    "pr": np.linspace(0, 1, 501),
    "froc": np.logspace(-2, 1, 301),
}
_SENSITIVITY_AT = {"sensitivity_at_0.1_fp": 0.1, "sensitivity_at_0.5_fp": 0.5, "sensitivity_at_1_fp": 1.0}
_ROUNDING = 1e-12


class _Ranking:
    """Scored items, sorted once for all resamples."""

    def __init__(self, items: Sequence[tuple[int, float, bool]]) -> None:
        cases, scores, true = np.reshape(items, (-1, 3)).T
        thresholds, self.steps = np.unique(-scores, return_inverse=True)
        self.cases, self.true, self.length = cases.astype(int), true, len(thresholds) + 1

    def counts(self, weights: Array) -> tuple[Array, Array]:
        """True and false items at each falling threshold, from none to all."""
        own = weights[self.cases]
        true, false = (np.bincount(self.steps + 1, own * kind, self.length) for kind in (self.true, 1 - self.true))
        return true.cumsum(), false.cumsum()


def diagnosis(cases: Mapping[int, tuple[float, bool]], weights: Array) -> dict[str, Array]:
    """`cases` maps a column of the weights to its score and truth. Each result has a row for each row of weights."""
    ranking = _Ranking([(case, score, positive) for case, (score, positive) in cases.items()])
    auroc, roc = np.full(len(weights), np.nan), np.full((len(weights), len(CURVE_AXES["roc"])), np.nan)
    for row, resample in enumerate(weights):
        true, false = ranking.counts(resample)
        if true[-1] and false[-1]:
            sensitivity, false_rate = true / true[-1], false / false[-1]
            auroc[row] = np.trapezoid(sensitivity, false_rate)
            roc[row] = np.interp(CURVE_AXES["roc"] + _ROUNDING, false_rate, sensitivity)
    return {"auroc": auroc, "roc": roc}


def localisation(cases: Mapping[int, Matches], weights: Array) -> dict[str, Array]:
    """A miss is never reached by any threshold, so it lowers the recall and adds no precision."""
    hits = [(case, score, True) for case, matches in cases.items() for score in matches.hits]
    false = [(case, score, False) for case, matches in cases.items() for score in matches.false_positives]
    ranking = _Ranking(hits + false)
    own = weights[:, list(cases)]
    lesion_counts, case_counts = own @ [matches.lesion_count for matches in cases.values()], own.sum(axis=1)
    results = {name: np.full(len(weights), np.nan) for name in ("ap", "pauc", *_SENSITIVITY_AT)}
    results |= {name: np.full((len(weights), len(CURVE_AXES[name])), np.nan) for name in ("pr", "froc")}
    for row in np.flatnonzero(lesion_counts):
        found, wrong = ranking.counts(weights[row])
        recall, rate = found / lesion_counts[row], wrong / case_counts[row]
        precision = found / np.maximum(found + wrong, 1)
        results["ap"][row] = np.diff(recall) @ precision[1:]
        # The FROC curve is a staircase that stays at its last sensitivity.
        results["pauc"][row] = np.diff(np.append(rate, np.inf).clip(*PARTIAL_AREA_RANGE)) @ recall
        reached = np.searchsorted(rate, np.append(CURVE_AXES["froc"], [*_SENSITIVITY_AT.values()]) + _ROUNDING) - 1
        results["froc"][row], named = np.split(recall[reached], [len(CURVE_AXES["froc"])])
        for name, sensitivity in zip(_SENSITIVITY_AT, named, strict=True):
            results[name][row] = sensitivity
        first = np.searchsorted(recall, np.maximum(CURVE_AXES["pr"] - _ROUNDING, _ROUNDING))
        results["pr"][row] = np.append(precision, 0)[first]
    return results

"""Turns peak probabilities into the chance that a candidate is a lesion, and chooses the operating point."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from pcaunet.evaluation.case_score import CaseScore
from pcaunet.geometry import Array
from pcaunet.model import Calibration

FEWEST_OF_EACH = 10
"""Hits, and false positives."""
_SLOPE_RANGE = (0.05, 20.0)


def fit_calibration(scores: Sequence[CaseScore], folds: tuple[str, ...]) -> Calibration | None:
    """From uncalibrated out-of-fold candidates. None where there are too few."""
    usable = [score for score in scores if score.failure is None and not score.seen_in_training]
    matches = [score.matches["lesion"] for score in usable if "lesion" in score.matches]
    hits = [peak for own in matches for peak in own.hits]
    false_positives = [peak for own in matches for peak in own.false_positives]
    if min(len(hits), len(false_positives)) < FEWEST_OF_EACH:
        return None
    peaks = np.array(hits + false_positives)
    is_hit = np.arange(len(peaks)) < len(hits)
    # Platt's softened targets keep the fit finite where hits and false positives do not overlap.
    targets = np.where(is_hit, (len(hits) + 1) / (len(hits) + 2), 1 / (len(false_positives) + 2))
    slope, intercept = _logistic_fit(Calibration.logit(peaks), targets)
    fitted = Calibration(
        slope=slope, intercept=intercept, threshold=0, hits=len(hits), false_positives=len(false_positives), folds=folds
    )
    threshold = _best_f1_threshold(fitted.score(peaks), is_hit, sum(own.lesion_count for own in matches))
    return fitted.model_copy(update={"threshold": threshold})


def _logistic_fit(logits: Array, targets: Array) -> list[float]:
    """The slope is held above 0, so that calibration never reorders candidates."""
    design = np.column_stack([logits, np.ones_like(logits)])

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        linear = design @ parameters
        return np.sum(np.logaddexp(0, linear) - targets * linear), (expit(linear) - targets) @ design

    return minimize(loss_and_gradient, [1.0, 0.0], jac=True, bounds=[_SLOPE_RANGE, (None, None)]).x.tolist()


def _best_f1_threshold(scores: Array, is_hit: Array, lesion_count: int) -> float:
    """Midway between the last candidate that is kept and the first that is not."""
    levels, level_of = np.unique(-scores.astype(np.float32), return_inverse=True)
    found, kept = np.bincount(level_of, is_hit).cumsum(), np.bincount(level_of).cumsum()
    best = np.argmax(found / (kept + lesion_count))
    return float(np.append(-levels, 0.0)[best : best + 2].mean())

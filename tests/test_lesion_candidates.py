import numpy as np
import pytest
from evaluation_builders import GRID, painted, scored
from numpy import s_
from report_guided_annotation import extract_lesion_candidates
from scipy import ndimage
from scipy.special import expit, logit

from pcaunet.evaluation.calibration import fit_calibration
from pcaunet.evaluation.scoring import score_failure
from pcaunet.geometry import Grid, Volume
from pcaunet.inference.lesions import detect
from pcaunet.model import Calibration
from pcaunet.plan import DetectionPlan
from pcaunet.scan import Labels

PLAN = DetectionPlan()
LESION = s_[2:5, 4:10, 4:10]


def random_probabilities(seed, noise=0.0):
    random, grid = np.random.default_rng(seed), Grid((48, 40, 12), (0.78, 0.78, 3.0))
    field = ndimage.gaussian_filter(random.normal(size=grid.shape_zyx), (1, 3, 3), mode="wrap")
    field = field / field.std() + noise * random.normal(size=grid.shape_zyx)
    return Volume(expit(3 * field - 9).astype(np.float32), grid)


@pytest.mark.parametrize("seed", range(6))
def test_candidates_equal_picais_where_no_size_limit_applies(seed):
    probability = random_probabilities(seed)
    expected, _, _ = extract_lesion_candidates(probability.array, "dynamic", min_voxels_detection=0)
    found = detect(probability, DetectionPlan(smallest_lesion_mm3=0), None)
    assert len(found.scores) > 1
    np.testing.assert_array_equal(found.detection_map.array, expected)


@pytest.mark.parametrize("hot_voxel", [s_[7, 20, 20], s_[3, 6, 6]], ids=["apart", "inside"])
def test_a_hot_voxel_neither_erases_nor_holes_a_lesion(hot_voxel):
    found = detect(painted((LESION, 0.3), (hot_voxel, 0.99)), PLAN, None)
    np.testing.assert_array_equal(found.detection_map.array, painted((LESION, 0.3)).array)


@pytest.mark.parametrize(("spacing_mm", "count"), [((0.5, 0.5, 3.0), 0), ((1.0, 1.0, 3.0), 1)])
def test_the_smallest_lesion_is_a_volume_not_a_voxel_count(spacing_mm, count):
    probability = painted((s_[3, 4:6, 4:6], 0.9), grid=Grid(GRID.size_xyz, spacing_mm))
    assert len(detect(probability, PLAN, None).scores) == count


@pytest.mark.parametrize("seed", range(3))
def test_the_detection_map_gives_back_the_same_candidates(seed):
    probability = random_probabilities(seed, noise=0.5)
    before = probability.array.copy()
    found = detect(probability, PLAN, None)
    assert ndimage.label(found.detection_map.array, np.ones((3, 3, 3)))[1] == len(found.scores) > 1
    np.testing.assert_array_equal(detect(found.detection_map, PLAN, None).candidates.array, found.candidates.array)
    np.testing.assert_array_equal(probability.array, before)


def test_faint_peaks_are_no_candidates_and_weak_ones_no_lesions():
    found = detect(painted((LESION, 0.4), (s_[2:5, 14:20, 4:10], 0.8), (s_[2:5, 4:10, 14:20], 0.009)), PLAN, None)
    assert found.scores == pytest.approx((0.8, 0.4))
    assert (found.lesion_count, found.threshold, found.calibrated) == (1, 0.5, False)


def test_saturated_peaks_get_distinct_scores():
    found = detect(painted((LESION, 1), (s_[2:5, 14:20, 4:10], 1)), PLAN, None)
    assert len(np.unique(found.detection_map.array)) == 3


@pytest.mark.parametrize("slope", [0.05, 1, 20])
def test_calibration_keeps_the_order_of_cases_in_float32(slope):
    calibration = Calibration(slope=slope, intercept=2, threshold=0.5, hits=10, false_positives=10, folds=("0",))
    peaks = [0.011, 0.0111, 0.5, 0.501, 0.999, 0.99999, 1 - 2**-23, 1 - 2**-24, 1]
    scores = np.float32([detect(painted((LESION, peak)), PLAN, calibration).case_score for peak in peaks])
    assert (np.diff(scores) > 0).all() and scores[0] > 0 and scores[-1] <= 1


def test_calibration_recovers_the_true_chance_of_a_hit():
    random = np.random.default_rng(0)
    peaks = random.uniform(0.02, 0.999, 6000)
    is_hit = random.random(6000) < expit(0.6 * logit(peaks) - 1)
    fitted = fit_calibration([scored(0, peaks[is_hit].tolist(), peaks[~is_hit].tolist())], ("0",))
    assert (fitted.slope, fitted.intercept) == pytest.approx((0.6, -1), abs=0.07)
    # For calibrated scores, the threshold with the best F1 is half of that F1.
    kept = fitted.score(peaks) >= fitted.threshold
    assert fitted.threshold == pytest.approx((kept & is_hit).sum() / (kept.sum() + is_hit.sum()), abs=0.05)


def test_separable_candidates_give_a_finite_fit_that_parts_them():
    fitted = fit_calibration([scored(case, [0.9 + case / 200], [0.1 + case / 200]) for case in range(12)], ("0",))
    assert fitted.score(0.155) < fitted.threshold < fitted.score(0.9) < 0.95


def test_reversed_candidates_still_give_a_rising_calibration():
    assert fit_calibration([scored(case, [0.2], [0.8]) for case in range(12)], ("0",)).slope > 0


def test_too_few_held_out_candidates_give_no_calibration():
    scores = [scored(case, [0.9], [0.1, 0.2]) for case in range(10)]
    assert fit_calibration([*scores, score_failure("x", "x", Labels(), False, "gone")], ("0",)).false_positives == 20
    assert fit_calibration([*scores[1:], scores[0].model_copy(update={"seen_in_training": True})], ("0",)) is None

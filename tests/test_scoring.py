from dataclasses import replace

import numpy as np
import picai_eval
import pytest
from evaluation_builders import GRID, mask, painted, random_case, scored
from numpy import s_
from sklearn.metrics import roc_auc_score

from pcaunet.errors import CaseError, PcaunetError
from pcaunet.evaluation.figures import resample_patients
from pcaunet.evaluation.matching import Matches
from pcaunet.evaluation.scoring import CaseScore, score_case, score_failure, summarise
from pcaunet.geometry import Grid, Volume
from pcaunet.scan import PZ, TZ, Labels

LESION = s_[2:4, 2:8, 2:8]


def values(scores, group="detection"):
    return {name: figure["value"] for name, figure in summarise(scores, bootstraps=0).figures[group].items()}


def matches(reference, detection_map):
    return score_case("a", "a", Labels(lesion=reference), None, detection_map=detection_map).matches["lesion"]


def gland_overlap(predicted, reference):
    return score_case("a", "a", Labels(gland=reference), None, gland=predicted).overlaps["gland"]


@pytest.mark.parametrize("seed", range(4))
def test_ap_and_auroc_equal_picai_evals_on_the_set_and_on_a_resample(seed):
    random = np.random.default_rng(seed)
    cases = {f"{number:02}": random_case(random) for number in range(60)}
    ours = [score_case(name, name, Labels(lesion=a), None, detection_map=b) for name, (a, b) in cases.items()]
    references, maps = ([volume.array for volume in side] for side in zip(*cases.values(), strict=True))
    peer = picai_eval.evaluate(maps, references, subject_list=list(cases), num_parallel_calls=1)
    samples = summarise(ours, bootstraps=1, seed=seed).samples["detection"]
    drawn = np.repeat(list(cases), resample_patients(list(cases), 1, seed)[1].astype(int)).tolist()
    assert 0.05 < peer.AP < 0.95
    assert samples["ap"] == pytest.approx([peer.AP, peer.calc_AP(drawn)], abs=1e-9)
    assert samples["auroc"] == pytest.approx([peer.auroc, peer.calc_auroc(drawn)], abs=1e-9)
    assert samples["score"][0] == pytest.approx(peer.score, abs=1e-9)
    assert samples["sensitivity_at_0.5_fp"][0] == pytest.approx(peer.lesion_TPR_at_FPR(0.5))


@pytest.mark.parametrize(
    ("length", "expected"), [(10, Matches(hits=[0.5])), (11, Matches(false_positives=[0.5], misses=1))]
)
def test_a_hit_needs_an_iou_of_a_tenth(length, expected):
    assert matches(mask(s_[0, 0, :length]), painted((s_[0, 0, 0], 0.5))) == expected


def test_the_better_overlap_is_the_hit_and_a_further_candidate_is_dropped():
    found = matches(mask(s_[0, 0, :10]), painted((s_[0, 0, :2], 0.75), (s_[0, 0, 4:10], 0.5)))
    assert found == Matches(hits=[0.5])


def test_more_matches_beat_more_overlap():
    reference = mask(s_[0, 0, :16], s_[0, 0, 17:20])
    assert matches(reference, painted((s_[0, 0, :2], 0.25), (s_[0, 0, 3:20], 0.5))) == Matches(hits=[0.25, 0.5])


def test_the_froc_curve_keeps_its_last_point_when_nothing_is_missed():
    found = values([scored(0, [0.9], [0.5]), scored(1, [0.3])])
    assert (found["sensitivity_at_0.1_fp"], found["sensitivity_at_0.5_fp"]) == (0.5, 1)
    assert found["pauc"] == pytest.approx(0.5 * (0.5 - 0.1) + 1 * (10 - 0.5))
    assert found["ap"] == pytest.approx(0.5 * 1 + 0.5 * 2 / 3)


def test_a_set_without_lesions_has_undefined_figures_and_is_saved(tmp_path):
    result = summarise([scored(0, false_positives=[0.4]), scored(1)])
    result.save(tmp_path)
    assert {figure["value"] for figure in result.metrics["detection"].values()} == {None}
    assert result.metrics["counts"]["detection"]["false_positives"] == 1


def test_a_positive_without_an_outline_counts_for_the_diagnosis_alone():
    found = painted((LESION, 0.5))
    for lesion in (None, mask()):
        score = score_case("a", "a", Labels(lesion=lesion), True, detection_map=found)
        assert (score.positive, score.matches) == ({"lesion": True}, {})
    assert score_case("a", "a", Labels(), False, detection_map=found).matches["lesion"].false_positives == (0.5,)
    assert score_case("a", "a", Labels(), None, detection_map=found).positive == {}


@pytest.mark.parametrize("positive", [True, False])
def test_a_failed_case_counts_as_the_wrong_diagnosis(positive):
    labels = Labels(lesion=mask(LESION) if positive else mask(), gland=mask(LESION))
    scores = [scored(0, [0.9]), scored(1), score_failure("2", "2", labels, None, "no prediction")]
    assert (values(scores)["auroc"], values(scores)["ap"]) == (0.5, 0.5)
    assert "gland" not in summarise(scores).figures.get("dice", {})


def test_the_operating_point_is_scored_from_the_reported_lesions():
    stray, found = s_[6:8, 14:20, 14:20], painted((LESION, 0.9))
    scores = [
        score_case(str(case), str(case), Labels(lesion=reference), None, lesions=shown, detection_map=found)
        for case, (reference, shown) in enumerate(
            [
                (mask(LESION, stray), mask(LESION)),
                (mask(LESION), mask()),
                (mask(), mask(stray)),
                *[(mask(), mask())] * 2,
            ]
        )
    ]
    names = ("lesion_sensitivity", "false_positives_per_case", "case_sensitivity", "case_specificity")
    assert [values(scores)[name] for name in names] == pytest.approx([1 / 3, 1 / 5, 1 / 2, 2 / 3])
    assert values(scores, "dice") == pytest.approx({"lesion": (2 / 3 + 0) / 2})


def test_volumes_on_different_grids_are_refused():
    with pytest.raises(CaseError, match="different grids"):
        matches(mask(LESION), painted((LESION, 0.5), grid=replace(GRID, origin_mm=(0, 0, 0))))


@pytest.mark.parametrize(("value", "cause"), [(0.7, "probability map"), (-1, "negative"), (np.nan, "non-finite")])
def test_what_is_no_detection_map_is_refused(value, cause):
    with pytest.raises(CaseError, match=cause):
        matches(mask(LESION), painted((LESION, 0.5), (s_[2, 2, 2], value)))


@pytest.mark.parametrize(
    ("first", "second", "gap_mm"), [(s_[1], s_[3], 6.0), (s_[:, 4], s_[:, 9], 2.5), (s_[..., 2], s_[..., 3], 0.5)]
)
def test_parallel_planes_lie_their_gap_apart(first, second, gap_mm):
    overlap = gland_overlap(mask(first), mask(second))
    assert (overlap.dice, overlap.hd95_mm, overlap.surface_distance_mm) == pytest.approx((0, gap_mm, gap_mm))


def test_hd95_is_the_worse_direction_and_the_mean_pools_both():
    overlap = gland_overlap(mask(s_[0, 0, :1]), mask(s_[0, 0, :21]))
    assert (overlap.hd95_mm, overlap.surface_distance_mm) == pytest.approx((19 * 0.5, 210 * 0.5 / 22))
    assert (overlap.volume_bias_ml, overlap.volume_error_percent) == pytest.approx((-20 * 0.00075, 2000 / 21))


def test_concentric_spheres_match_their_closed_forms():
    grid = Grid((90, 72, 60), (0.4, 0.5, 0.6))
    radius_mm = np.linalg.norm(
        grid.position_mm(np.moveaxis(np.indices(grid.shape_zyx), 0, -1)) - grid.centre_mm, axis=-1
    )
    overlap = gland_overlap(Volume(radius_mm < 12, grid), Volume(radius_mm < 16, grid))
    assert overlap.dice == pytest.approx(2 * 12**3 / (12**3 + 16**3), abs=0.005)
    assert overlap.volume_error_ml == pytest.approx(4 / 3 * np.pi * (16**3 - 12**3) / 1000, rel=0.01)
    assert (overlap.hd95_mm, overlap.surface_distance_mm) == pytest.approx((4, 4), abs=0.25)


def test_an_empty_mask_gets_the_worst_distance_that_the_image_allows():
    overlap = gland_overlap(mask(), mask(LESION))
    assert (overlap.dice, overlap.hd95_mm) == pytest.approx((0, np.linalg.norm([12, 12, 24])))


def test_zones_are_scored_apart_and_a_score_survives_json():
    reference = painted((s_[2:4, :4], PZ), (s_[2:4, 4:12], TZ), dtype=np.uint8)
    predicted = painted((s_[2:4, :8], PZ), (s_[2:4, 8:12], TZ), dtype=np.uint8)
    score = score_case("a", "a", Labels(gland=mask(s_[2:4, :12]), zones=reference), None, zones=predicted)
    assert values([score], "dice") == pytest.approx({"gland": 1, "pz": 2 / 3, "tz": 2 / 3})
    assert CaseScore.model_validate_json(score.model_dump_json()) == score


def ranked(truth, case_scores, copies=1):
    return [
        scored(f"{patient}.{copy}", *(([value], []) if positive else ([], [value])), patient=patient)
        for patient, (positive, value) in enumerate(zip(truth, case_scores, strict=True))
        for copy in range(copies)
    ]


def test_the_spread_of_the_auroc_matches_delongs_and_repeated_scans_do_not_narrow_it():
    random = np.random.default_rng(0)
    truth = np.arange(200) < 80
    case_scores = 10 + truth + random.normal(size=200)
    wins = case_scores[truth, None] > case_scores[~truth]
    delong_sd = np.sqrt(wins.mean(1).var(ddof=1) / 80 + wins.mean(0).var(ddof=1) / 120)
    once, thrice = (summarise(ranked(truth, case_scores, copies)).figures["detection"]["auroc"] for copies in (1, 3))
    assert once["value"] == pytest.approx(roc_auc_score(truth, case_scores))
    assert (once["two_sd"], once["high"] - once["low"]) == pytest.approx((2 * delong_sd, 3.92 * delong_sd), rel=0.1)
    assert thrice == pytest.approx(once)


def test_a_paired_comparison_finds_a_small_gain_that_the_intervals_hide():
    truth = np.arange(100) < 40
    noise = 10 + np.random.default_rng(1).normal(size=100)
    better, worse = (summarise(ranked(truth, noise + gain * truth), bootstraps=200) for gain in (1.1, 1.0))
    gap = better.difference_from(worse)["detection"]["auroc"]
    assert better.figures["detection"]["auroc"]["low"] < worse.figures["detection"]["auroc"]["value"]
    assert gap["value"] == pytest.approx(
        roc_auc_score(truth, noise + 1.1 * truth) - roc_auc_score(truth, noise + truth)
    )
    assert gap["low"] > 0 and gap["p"] < 0.05
    assert better.difference_from(better)["detection"]["auroc"]["p"] == 1
    with pytest.raises(PcaunetError, match="same cases"):
        better.difference_from(summarise(worse.scores[1:], bootstraps=200))


def test_one_patient_gives_a_dice_without_an_interval():
    scores = [score_case(scan, "one", Labels(gland=mask(LESION)), None, gland=mask(LESION)) for scan in "ab"]
    assert summarise(scores).figures["dice"]["gland"] == {"value": 1, "low": None, "high": None, "two_sd": None}

import shutil
from dataclasses import replace

import numpy as np
import pytest

from pcaunet import CaseError, Grid, HookResult, Model, Predictor, Volume
from pcaunet.inference.voting import gland_mask, pool
from pcaunet.preprocessing.location import choose_location
from pcaunet.simulation.cohort import simulate_case

GRID = Grid((60, 60, 20), (3.0, 3.0, 3.0))


@pytest.fixture(scope="module")
def predictor(tiny_model):
    return Predictor(tiny_model)


@pytest.fixture(scope="module")
def case():
    return simulate_case(99, small=True)


def dice(a, b):
    return 2 * np.sum((a > 0) & (b > 0)) / (np.sum(a > 0) + np.sum(b > 0))


def with_images(scan, change):
    return replace(scan, images={name: change(name, image) for name, image in scan.images.items()})


def whole_gland(predictor, scan):
    prediction = predictor.predict(scan)
    return prediction.on_t2w(prediction.gland)


def test_an_unseen_gland_is_found_and_its_zones_fill_it(predictor, case):
    scan, labels = case
    prediction = predictor.predict(scan)
    assert dice(prediction.on_t2w(prediction.gland).array, labels.gland.array) > 0.8
    assert np.array_equal(prediction.zones.array > 0, prediction.gland.array > 0)
    assert not prediction.detection.calibrated
    assert not predictor.has_seen(scan)


@pytest.mark.parametrize("axes", [np.diag([-1, -1, 1]), np.eye(3)[[2, 0, 1]], -np.eye(3)[[1, 0, 2]]])
def test_any_axis_order_gives_the_same_gland_in_space_on_the_inputs_grid(predictor, case, axes):
    scan = case[0]
    turned = with_images(scan, lambda _, image: image.turned_towards(axes))
    gland = whole_gland(predictor, turned)
    assert gland.grid == turned.t2w.grid
    assert dice(gland.resampled(scan.t2w.grid, "nearest").array, whole_gland(predictor, scan).array) > 0.999


def test_intensity_scale_offset_and_a_few_extreme_voxels_change_nothing(predictor, case):
    def disturbed(name, image):
        array = image.array.copy() if name == "adc" else image.array * 275 + 1e4
        array[0, 0, 0] = 1e9
        return image.with_array(array)

    assert (
        dice(whole_gland(predictor, with_images(case[0], disturbed)).array, whole_gland(predictor, case[0]).array)
        > 0.99
    )


def test_several_models_vote_together(tiny_model, predictor, case, tmp_path):
    both = Predictor([tiny_model, Model.load(shutil.copytree(tiny_model, tmp_path / "copy"))]).predict(case[0])
    alone = predictor.predict(case[0])
    np.testing.assert_allclose(both.probabilities["lesion"].array, alone.probabilities["lesion"].array, atol=1e-5)
    assert (both.member_agreement, alone.member_agreement) == (1, None)


def test_a_hook_adds_a_map_and_cannot_change_a_mask(tiny_model, case):
    def guide(prediction, runs):
        return HookResult(maps={"guide": Volume(runs[0].inputs[3], runs[0].grid)}, notes={"members": len(runs)})

    def vandal(prediction, runs):
        prediction.gland.array[:] = 0

    prediction = Predictor(tiny_model, hooks=[guide]).predict(case[0])
    assert dice(prediction.maps["guide"].array > 0.5, prediction.gland.array) > 0.8
    assert prediction.notes == {"members": 1}
    with pytest.raises(ValueError, match="read-only"):
        Predictor(tiny_model, hooks=[vandal]).predict(case[0])


def test_votes_are_averaged_by_class_and_their_spread_is_the_uncertainty():
    def vote(**values):
        return {name: Volume(np.full(GRID.shape_zyx, value, np.float32), GRID) for name, value in values.items()}

    means, uncertainty = pool([vote(gland=0.9, lesion=0.2), vote(gland=0.6, lesion=0.6), vote(gland=0.3)], GRID)
    assert [volume.array.mean() for volume in (*means.values(), uncertainty)] == pytest.approx([0.6, 0.4, 0.4])
    assert pool([vote(gland=0.25)], GRID)[1].array.mean() == pytest.approx(0.811278, abs=1e-5)


def blobs(*boxes):
    array = np.zeros(GRID.shape_zyx, np.float32)
    for window, value in boxes:
        array[window] = value
    return Volume(array, GRID)


def test_the_surest_region_beats_the_largest_and_a_close_call_is_flagged():
    gland = (np.s_[5:15, 25:35, 25:35], 0.99)
    location = choose_location(blobs(gland, (np.s_[2:18, 40:55, 22:38], 0.55)))
    assert location.box == GRID.cropped([(5, 15), (25, 35), (25, 35)])
    assert not location.doubts
    assert "another region" in choose_location(blobs(gland, (np.s_[5:15, 38:48, 25:35], 0.95))).doubts[0]


def test_no_gland_is_an_error_and_a_faint_one_is_flagged():
    with pytest.raises(CaseError, match="no prostate"):
        choose_location(blobs())
    assert "only 40% sure" in choose_location(blobs((np.s_[5:15, 25:35, 25:35], 0.4))).doubts[0]


def test_the_gland_is_one_piece_without_holes():
    body = (np.s_[5:15, 25:35, 25:35], 1)
    mask = gland_mask(blobs(body, (np.s_[9, 30, 30], 0), (np.s_[1, 1, 1], 1)), 0.5)
    assert np.array_equal(mask.array, blobs(body).array)

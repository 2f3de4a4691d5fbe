from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy.spatial.transform import Rotation

from pcaunet.errors import CaseError, PcaunetError
from pcaunet.geometry import Grid, Volume
from pcaunet.preprocessing.prior import Prior, gland_frame
from pcaunet.reporting.prior_picture import save_prior_picture
from pcaunet.scan import PZ, TZ, Labels

GRID = Grid((1, 1, 1), (1.0, 1.0, 1.0)).centred((0, 0, 0), (61, 61, 41), (1.5, 1.5, 2.0))
# Places in gland radii: x to the left, y to the back.
LEFT_PZ, RIGHT_PZ, FRONT, OUTSIDE = (0.5, 0.5, 0), (-0.5, 0.5, 0), (0, -0.5, 0), (0, -1.5, 0)


def positions(grid):
    return grid.position_mm(np.moveaxis(np.indices(grid.shape_zyx), 0, -1))


def case(lesion_at=None, radii=(26, 18, 21), centre=(0, 0, 0), roll=0):
    """An ellipsoid whose back half is PZ."""
    turn = Rotation.from_euler("z", roll, degrees=True).as_matrix()
    place = (positions(GRID) - centre) @ turn / radii
    gland = np.linalg.norm(place, axis=-1) < 1
    lesion = np.linalg.norm(place - lesion_at, axis=-1) < 0.3 if lesion_at else np.zeros_like(gland)
    masks = {"gland": gland, "zones": gland * np.where(place[..., 1] > 0, PZ, TZ), "lesion": lesion}
    return Labels(**{name: Volume(mask.astype(np.uint8), GRID) for name, mask in masks.items()})


def values(prior, *places):
    aligned = prior.aligned(case().gland, GRID).array
    return [aligned[*np.rint(GRID.index_zyx(np.multiply(place, (26, 18, 21)))).astype(int)] for place in places]


def centre_of(volume):
    return np.average(positions(volume.grid).reshape(-1, 3), axis=0, weights=volume.array.ravel())


@pytest.mark.parametrize("mu", [0, 0.01, 0.33])
def test_prior_is_the_mean_of_the_papers_maps(mu):
    prior = Prior.build(iter([case(LEFT_PZ), case(LEFT_PZ), case(FRONT), case()]), mu)
    expected = [(2 + 2 * 3 * mu) / 4, 3 * mu, (1 + 3 * mu) / 4, 0]
    assert values(prior, LEFT_PZ, RIGHT_PZ, FRONT, OUTSIDE) == pytest.approx(expected, abs=1e-5)
    assert prior.peak == pytest.approx(max(expected), abs=1e-5)


def test_fully_labelled_priors_average_exactly_at_every_voxel():
    cases = [case(LEFT_PZ), case(FRONT, radii=(20, 22, 17), roll=8), case(centre=(5, 3, -4))]
    singles = [Prior.build([one], 0.2).probability for one in cases]
    np.testing.assert_allclose(Prior.build(cases, 0.2).probability, np.mean(singles, axis=0), atol=1e-5)


def test_an_unknown_label_does_not_count_as_zero():
    cases = [case(LEFT_PZ), replace(case(), zones=None), replace(case(), lesion=None), Labels()]
    prior = Prior.build(cases, 0.1)
    assert values(prior, LEFT_PZ, RIGHT_PZ, FRONT) == pytest.approx([0.5 + 0.5 * 0.3, 0.3, 0.1], abs=1e-5)
    assert (prior.lesion_cases, prior.zone_cases) == (2, 2)


def test_a_cohort_without_zones_gets_the_prevalence_prior():
    cases = [case(LEFT_PZ), case()]
    without = Prior.build([replace(one, zones=None) for one in cases], 0.33)
    np.testing.assert_array_equal(without.probability, Prior.build(cases, 0).probability)


@pytest.mark.parametrize("pose", [{"centre": (9, -7, 6)}, {"radii": (33, 25, 16)}, {"roll": 15}, {"roll": -15}])
def test_prior_follows_the_glands_position_size_and_turn(pose):
    other = case(LEFT_PZ, **pose)
    aligned = Prior.build([case(LEFT_PZ)], 0).aligned(other.gland, GRID)
    assert aligned.array.dtype == np.float32
    assert np.linalg.norm(centre_of(aligned) - centre_of(other.lesion)) < 0.7
    assert aligned.array.sum() == pytest.approx(other.lesion.array.sum(), rel=0.1)


@pytest.mark.parametrize("roll", [0, 30, 44, 46, 90, 135])
def test_a_near_round_gland_is_not_spun(roll):
    frame = gland_frame(case(radii=(22.3, 22, 21.8), roll=roll).gland)
    np.testing.assert_allclose(frame[:3, :3], 22 * np.eye(3), atol=0.7)


def test_frame_is_the_same_for_all_48_axis_orders():
    gland = case(centre=(4, 2, -3), roll=12).gland
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        turned = gland.turned_towards(np.eye(3)[:, order] * signs)
        np.testing.assert_allclose(gland_frame(turned), gland_frame(gland), atol=1e-6)


def test_a_coarse_hazy_probability_map_aligns_like_the_mask():
    gland = case(centre=(8, 5, 0), roll=10).gland
    coarse = gland.resampled(GRID.with_spacing((2.4, 2.4, 3.0)))
    np.testing.assert_allclose(gland_frame(coarse.with_array(0.05 + 0.9 * coarse.array)), gland_frame(gland), atol=0.5)


def test_a_gland_of_one_voxel_still_aligns():
    speck = Volume(np.ones((1, 1, 1), np.uint8), Grid((1, 1, 1), (3.0, 3.0, 3.0)))
    assert 0 < Prior.build([case()], 0.1).aligned(speck, GRID).array.max() <= 0.3 + 1e-6


def test_asymmetry_is_positive_towards_the_patients_left():
    cases = [case(LEFT_PZ)] * 3 + [case(RIGHT_PZ)]
    assert Prior.build(cases, 0).asymmetry == pytest.approx(0.5, abs=0.01)


def test_prior_survives_safetensors_in_under_half_a_megabyte():
    prior = Prior.build([case(LEFT_PZ), replace(case(), zones=None)], 0.01)
    stored = safetensors.numpy.save(prior.to_arrays())
    loaded = Prior.from_arrays(safetensors.numpy.load(stored))
    assert len(stored) < 500_000
    assert (loaded.mu, loaded.lesion_cases, loaded.zone_cases) == (0.01, 2, 1)
    np.testing.assert_array_equal(loaded.probability, prior.probability)


def test_unusable_input_is_refused_by_cause():
    with pytest.raises(PcaunetError, match="prior is empty"):
        Prior.build([case()], 0)
    with pytest.raises(PcaunetError, match=r"0 to 0\.33"):
        Prior.build([case()], 0.5)
    with pytest.raises(CaseError, match="gland is empty"):
        Prior.build([case()], 0.1).aligned(case().lesion, GRID)


def test_picture_shows_a_left_lesion_on_the_viewers_right(tmp_path):
    columns = []
    for place in (LEFT_PZ, RIGHT_PZ):
        save_prior_picture(Prior.build([case(place)], 0), tmp_path / "prior.png", simulated=True)
        red, _, blue = np.asarray(Image.open(tmp_path / "prior.png").convert("RGB"), int).transpose(2, 0, 1)
        columns.append(np.nonzero((red > 245) & (red - blue > 40))[1].mean())
    assert columns[0] > columns[1] + 20

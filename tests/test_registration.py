from dataclasses import replace

import numpy as np
import pytest
from dicom_builders import load
from scipy.spatial.transform import Rotation

from pcaunet.cohort.case import Source
from pcaunet.cohort.images import read_image
from pcaunet.geometry import Volume
from pcaunet.preprocessing.registration import align_diffusion
from pcaunet.simulation.cohort import simulate_case
from pcaunet.simulation.gland import EASY

SHIFTS_MM = [(6, 0, 0), (0, -4, 0), (0, 0, 4.5), (-3, 3, -3), (2, 1, 0)]


def aligned(seed, small=True):
    scan, labels = simulate_case(seed, small=small, difficulty=replace(EASY, motion_mm=0.0))
    return scan, labels.gland.box_grid()


def with_diffusion(scan, change):
    return replace(scan, images={name: one if name == "t2w" else change(one) for name, one in scan.images.items()})


def moved(scan, shift_mm, degrees=(0, 0, 0), centre_mm=(0, 0, 0)):
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    motion[:3, 3] = np.add(shift_mm, centre_mm) - motion[:3, :3] @ centre_mm
    return with_diffusion(scan, lambda image: Volume(image.array, image.grid.moved(motion)))


def apart_mm(scan, other, points_mm):
    ours, theirs = scan.images["adc"].grid, other.images["adc"].grid
    return np.linalg.norm(ours.position_mm(theirs.index_zyx(points_mm)) - points_mm, axis=-1).max()


@pytest.mark.parametrize("seed", range(4))
def test_an_aligned_pair_is_left_alone(seed):
    scan, box = aligned(seed)
    result = align_diffusion(scan, box)
    assert result.images == scan.images and result.diffusion_shift_mm == (0, 0, 0) and not result.warnings


@pytest.mark.parametrize("shift_mm", SHIFTS_MM)
def test_a_known_shift_is_undone_without_touching_voxels(shift_mm):
    scan, box = aligned(0)
    result = align_diffusion(moved(scan, shift_mm), box)
    assert apart_mm(result, scan, box.corners_mm) < 1
    np.testing.assert_allclose(result.diffusion_shift_mm, np.negative(shift_mm), atol=0.6)
    assert result.images["hbv"].array is scan.images["hbv"].array
    assert result.images["hbv"].grid == result.images["adc"].grid
    assert bool(result.warnings) == (np.linalg.norm(shift_mm) > 5)


@pytest.mark.parametrize("degrees", [(8, 0, 0), (0, 0, -8)])
def test_a_turn_is_undone(degrees):
    scan, box = aligned(1, small=False)
    turned = moved(scan, (2, -3, 1), degrees, box.centre_mm)
    assert apart_mm(align_diffusion(turned, box), scan, box.corners_mm) < 1 < 5 < apart_mm(turned, scan, box.corners_mm)


def test_axis_order_and_intensity_scale_do_not_matter():
    scan, box = aligned(2)
    scan, axes = moved(scan, (3, -2, 2)), np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]])
    images = {name: one.with_array(one.array * 40 + 9).turned_towards(axes) for name, one in scan.images.items()}
    shifts = [align_diffusion(one, box).diffusion_shift_mm for one in (scan, replace(scan, images=images))]
    np.testing.assert_allclose(*shifts, atol=0.05)


def test_images_that_do_not_match_are_flagged_and_not_moved():
    scan, box = aligned(0)
    noise = with_diffusion(scan, lambda image: image.with_array(np.random.default_rng(0).random(image.array.shape)))
    for unmatched in (noise, moved(scan, (0, 0, 500)), with_diffusion(scan, lambda one: one.with_array(0 * one.array))):
        result = align_diffusion(unmatched, box)
        assert result.diffusion_shift_mm == (0, 0, 0) and "do not match" in result.warnings[0]


def test_diffusion_that_misses_part_of_the_gland_is_flagged():
    scan, box = aligned(0)
    top = round(scan.images["adc"].grid.index_zyx(box.centre_mm)[0]) + 1
    cut = with_diffusion(scan, lambda one: one.cropped([[0, top], *([0, size] for size in one.array.shape[1:])]))
    assert "cover only" in align_diffusion(cut, box).warnings[-1]


def test_a_scan_without_diffusion_is_returned_as_it_is():
    scan, box = aligned(0)
    scan = replace(scan, images={"t2w": scan.t2w})
    assert align_diffusion(scan, box) is scan


@pytest.mark.parametrize(("name", "label"), [("ProstateX-0000", "11373_1001396"), ("ProstateX-0001", "10795_1000811")])
def test_shifts_of_the_real_dwi_are_recovered(real_data, name, label):
    scan = load(real_data / "dicom" / "prostatex" / name)
    box = read_image(Source(path=next((real_data / "picai_labels" / "gland").glob(f"{label}*"))))[0].box_grid()
    unshifted = align_diffusion(scan, box)
    assert align_diffusion(unshifted, box).diffusion_shift_mm == (0, 0, 0)
    for shift_mm in SHIFTS_MM:
        assert apart_mm(align_diffusion(moved(scan, shift_mm), box), unshifted, box.corners_mm) < 1

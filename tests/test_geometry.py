import numpy as np
import pytest
import SimpleITK as sitk
from cohort_builders import AXIS_ORDERS, GRID, block, grids, noise, oriented, tilt, triples
from hypothesis import given
from hypothesis import strategies as st

from pcaunet.geometry import Grid, Volume


def itk_resampled(volume, grid, interpolator, fill=0):
    reference = Volume(np.zeros(grid.shape_zyx, np.uint8), grid).to_sitk()
    image = sitk.Cast(volume.to_sitk(), sitk.sitkFloat32)
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, sitk.Transform(), interpolator, fill))


def positions_mm(grid):
    return grid.position_mm(np.moveaxis(np.indices(grid.shape_zyx), 0, -1))


def off_voxel_edges(source, target):
    """Where rounding cannot decide which voxel is the nearest."""
    return (np.abs(source.index_zyx(positions_mm(target)) % 1 - 0.5) > 0.02).all(-1)


@given(grids(), triples(st.floats(-3, 15)))
def test_positions_and_indices_are_itks(grid, index_xyz):
    position_mm = noise(grid).to_sitk().TransformContinuousIndexToPhysicalPoint(index_xyz)
    assert grid.position_mm(index_xyz[::-1]) == pytest.approx(position_mm, abs=1e-9)
    assert grid.index_zyx(position_mm) == pytest.approx(index_xyz[::-1], abs=1e-9)


@pytest.mark.parametrize("axes", AXIS_ORDERS)
def test_canonical_is_itks_lps_and_stays_oblique(axes):
    volume = noise(oriented(GRID, tilt(16, -5, 3) @ axes))
    ours, itks = volume.canonical(), Volume.from_sitk(sitk.DICOMOrient(volume.to_sitk(), "LPS"))
    assert np.array_equal(ours.array, itks.array)
    assert ours.grid.matches(itks.grid) and volume.grid.canonical().matches(itks.grid)
    assert ours.grid.axes == pytest.approx(tilt(16, -5, 3))


@given(grids(), st.sampled_from(AXIS_ORDERS))
def test_turning_keeps_every_voxel_in_place(grid, axes):
    volume = noise(grid)
    turned = volume.turned_towards(axes)
    assert np.array_equal(itk_resampled(turned, grid, sitk.sitkNearestNeighbor), volume.array)
    assert np.array_equal(turned.resampled(grid, "nearest").array, volume.array)


@given(
    grids(),
    triples(st.floats(0.3, 3)),
    triples(st.floats(-3, 3)),
    st.sampled_from([0, 25]),
    st.sampled_from(AXIS_ORDERS),
)
def test_nearest_neighbour_is_itks(grid, scales, shift_mm, degrees, axes):
    volume = noise(grid)
    target = oriented(grid, grid.axes @ tilt(degrees, 0, 0) @ axes)
    target = target.centred(np.add(grid.centre_mm, shift_mm), (9, 8, 7), np.multiply(grid.spacing_mm, scales))
    ours, clear = volume.resampled(target, "nearest", fill=-1).array, off_voxel_edges(grid, target)
    assert ours.dtype == volume.array.dtype
    assert np.array_equal(ours[clear], itk_resampled(volume, target, sitk.sitkNearestNeighbor, -1)[clear])


@given(grids(), triples(st.floats(0.3, 1)), triples(st.floats(-3, 3)), st.sampled_from([0, 25]))
def test_linear_enlargement_is_itks(grid, scales, shift_mm, degrees):
    volume = noise(grid)
    target = oriented(grid, grid.axes @ tilt(0, degrees, 0))
    target = target.centred(np.add(grid.centre_mm, shift_mm), (9, 8, 7), np.multiply(grid.spacing_mm, scales))
    clear = off_voxel_edges(grid, target)
    itks = itk_resampled(volume, target, sitk.sitkLinear, -1)
    np.testing.assert_allclose(volume.resampled(target, fill=-1).array[clear], itks[clear], atol=0.05)


def test_shrinking_by_whole_voxels_gives_block_means():
    volume = noise(Grid((12, 12, 4), (0.5, 0.5, 3.0)))
    shrunk = volume.resampled(volume.grid.with_spacing((1.5, 2.0, 3.0)))
    np.testing.assert_allclose(shrunk.array, volume.array.reshape(4, 3, 4, 4, 3).mean((2, 4)), rtol=1e-5)


@pytest.mark.parametrize("degrees", [0, 20])
def test_shrinking_leaves_a_ramp_where_it_was(degrees):
    fine = Grid((80, 80, 20), (0.5, 0.5, 3.0))
    coarse = oriented(fine, tilt(degrees, 0, 0)).centred(np.add(fine.centre_mm, 0.3), (8, 8, 5), (2.3, 2.3, 3.0))
    shrunk = Volume(positions_mm(fine) @ (1, 2, 3), fine).resampled(coarse)
    np.testing.assert_allclose(shrunk.array, positions_mm(coarse) @ (1, 2, 3), atol=0.1)


@given(grids(), triples(st.floats(-30, 30)))
def test_a_mask_survives_a_trip_to_a_finer_oblique_grid(grid, degrees):
    grid = grid.centred(grid.centre_mm, np.minimum(grid.size_xyz, 6), np.clip(grid.spacing_mm, 1, 3))
    mask = noise(grid).with_array(noise(grid).array > 500)
    fine = oriented(grid, tilt(*degrees)).centred(grid.centre_mm, (64, 64, 64), (0.5, 0.5, 0.5))
    assert np.array_equal(mask.resampled(fine, "nearest").resampled(grid, "nearest").array, mask.array)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("degrees", [0, 20])
def test_a_grid_far_away_gets_the_fill(method, degrees):
    far = oriented(GRID, tilt(degrees, 0, 0)).centred((500, 0, 0), (4, 4, 4), (2, 2, 2))
    assert (noise().resampled(far, method, fill=7).array == 7).all()


def test_a_crop_keeps_its_place_and_an_empty_mask_has_no_box():
    mask = block(grid=oriented(GRID, tilt(20, 5, 0)))
    crop = mask.cropped(mask.bounding_box())
    assert crop.grid.matches(Volume.from_sitk(mask.to_sitk()[5:15, 4:14, 2:6]).grid)
    assert mask.grid.box_over(crop.grid) == [[2, 6], [4, 14], [5, 15]]
    assert crop.volume_ml == pytest.approx(400 * 0.5 * 0.6 * 3 / 1000)
    assert block(0).bounding_box() is None


def test_grids_match_through_rounding_but_not_through_a_shift():
    def shifted(mm):
        return Grid(GRID.size_xyz, GRID.spacing_mm, tuple(np.add(GRID.origin_mm, mm)))

    assert GRID.matches(shifted(1e-4)) and not GRID.matches(shifted(0.1))

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from cohort_builders import AXIS_ORDERS, GRID, block, grids, noise, oriented, save, save_nifti, tilt, zones
from hypothesis import given
from hypothesis import strategies as st

from pcaunet.cohort.case import Case, ReadOptions, Source
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_grid, write_image
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError
from pcaunet.geometry import Volume

SHIFTED = replace(GRID, origin_mm=(-4.0, 7.0, 11.0))


def case_with(paths, cspca=None, **options):
    labels = {key: Source(path=path) for key, path in paths.items()}
    return Case(case_id="a", patient="p", labels=labels, cspca=cspca, options=ReadOptions(**options))


@pytest.fixture
def read(tmp_path):
    def read(masks, grid=GRID, **options):
        paths = {key: save(mask, tmp_path / f"{key}.nrrd") for key, mask in masks.items()}
        return read_labels(case_with(paths, **options), grid)

    return read


@given(grids(), st.sampled_from(["LPS", "RAS", "SPL", "AIR", "IRP"]), st.sampled_from(AXIS_ORDERS), st.booleans())
def test_a_mask_in_any_axis_order_spacing_and_obliquity_round_trips(tmp_path_factory, grid, code, axes, sub_box):
    folder = tmp_path_factory.mktemp("trip")
    array = (noise(grid).array > 300).astype(np.uint8)
    array[-1, -1, -1], array[0] = 1, 0
    mask = Volume(array, grid)
    sitk.WriteImage(sitk.DICOMOrient(mask.to_sitk()[:, :, int(sub_box) :], code), folder / "theirs.nii.gz")
    write_image(mask.turned_towards(axes), folder / "ours.nii.gz")
    for name in ("theirs", "ours"):
        labels = read_labels(case_with({"gland": folder / f"{name}.nii.gz"}, labels_by="position"), grid)
        assert labels.gland.grid == grid and np.array_equal(labels.gland.array, array) and labels.warnings == ()


def test_the_same_voxels_under_a_rounded_or_turned_header_need_no_option(read):
    nudged = replace(GRID, origin_mm=tuple(np.add(GRID.origin_mm, 0.05)))
    for mask in (block(grid=nudged), Volume.from_sitk(sitk.DICOMOrient(block().to_sitk(), "RAI"))):
        assert np.array_equal(read({"gland": mask}).gland.array, block().array)


@pytest.mark.parametrize(
    ("grid", "difference"),
    [
        (SHIFTED, "lies 1.0 mm away"),
        (oriented(GRID, tilt(10.2, 0, 0)), "tilted 10.2°"),
        (replace(GRID, spacing_mm=(1.0, 1.0, 1.0)), "voxels of 1×1×1 mm"),
        (oriented(GRID, np.diag([-1, -1, 1])), "axes point other ways"),
    ],
)
def test_a_mask_of_the_scans_size_under_another_header_is_ambiguous(read, grid, difference):
    with pytest.raises(CaseError, match=f"T2W's size but .*{difference}.*--labels-by-index.*--labels-by-position"):
        read({"gland": block(grid=grid)})
    assert np.array_equal(read({"gland": block(grid=grid)}, labels_by="index").gland.array, block().array)


def test_by_position_follows_the_header(read):
    placed = read({"gland": block(grid=SHIFTED)}, labels_by="position").gland
    assert np.array_equal(placed.array, np.roll(block().array, 2, axis=2))


def test_a_mask_without_orientation_can_be_placed_only_by_index(tmp_path):
    paths = {"gland": save_nifti(tmp_path / "a.nii", block().array)}
    with pytest.raises(CaseError, match=r"no orientation.*--labels-by-index"):
        read_labels(case_with(paths), GRID)
    assert np.array_equal(read_labels(case_with(paths, labels_by="index"), GRID).gland.array, block().array)


def test_a_mask_outside_the_scan_is_refused_and_a_cut_one_is_flagged(read):
    with pytest.raises(CaseError, match="100% of the lesion mask lies outside"):
        read({"lesion": block()}, GRID.cropped([[6, 8], [0, 18], [0, 20]]))
    assert "25% of it lies outside" in read({"gland": block()}, GRID.cropped([[3, 8], [0, 18], [0, 20]])).warnings[0]


@pytest.mark.parametrize(("stored", "value"), [(0.9882, 1), (2.9999999, 3), (255, 1), (65535, 1), (5, 5)])
def test_values_are_rounded(read, stored, value):
    labels = read({"lesion": block(stored, dtype=np.float64)})
    assert np.array_equal(labels.lesion.array, block().array) and labels.lesion.array.dtype == np.uint8
    assert labels.lesion_values == (value,)


@pytest.mark.parametrize(
    ("key", "mask", "cause"),
    [
        ("lesion", block(0.5, dtype=np.float32), "fractions, such as 0.5"),
        ("lesion", block(0.1, dtype=np.float32), "fractions"),
        ("lesion", block(-1, dtype=np.int16), "value -1"),
        ("gland", block(0), "is empty"),
        ("gland", noise(), "like a scan"),
        ("zones", zones(3, 1), "values 1, 3"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_refused(read, key, mask, cause):
    with pytest.raises(CaseError, match=f"the {key} mask .*{cause}") as caught:
        read({key: mask})
    assert caught.value.file.name == f"{key}.nrrd"


def test_only_the_listed_values_count_as_lesion(read):
    labels = read({"lesion": zones(1, 3), "lesion:histology": block()}, lesion_values=(2, 3))
    assert np.array_equal(labels.lesion.array, zones(0, 1).array) and labels.lesion_values == (1, 3)
    assert np.array_equal(labels.other_lesions["histology"].array, block().array)


def test_a_positive_that_the_listed_values_leave_without_an_outline_is_warned_of(read):
    labels = read({"lesion": block()}, cspca=True, lesion_values=(2, 3))
    assert labels.lesion is None and "has no outline" in labels.warnings[0]


def test_a_missing_outline_is_a_negative_only_where_cspca_says_so(read):
    assert not read({}, cspca=False).lesion.array.any()
    assert not read({"lesion": block(0)}).lesion.array.any()
    assert read({}).lesion is read({}, cspca=True).lesion is read({"lesion": block(0)}, cspca=True).lesion is None
    assert "cspca is 0" in read({"lesion": block()}, cspca=False).warnings[0]


def test_zones_give_the_gland_and_doubtful_ones_are_flagged(read):
    labels = read({"zones": zones()}, grid=None)
    assert np.array_equal(labels.gland.array, block().array) and labels.gland.grid.matches(GRID)
    assert labels.warnings == ()
    assert "PZ lies in front" in read({"zones": zones(1, 2)}).warnings[0]
    assert read({"zones": block()}).zones is None
    assert "barely agree" in read({"zones": zones(), "gland": block().with_array(1 - block().array)}).warnings[0]


def test_picais_zones_on_a_sub_box_land_on_the_gland(real_data):
    def on_sub_box(case):
        return read_grid(case.labels["zones"]).size_xyz != read_grid(case.labels["gland"]).size_xyz

    cases = list(filter(on_sub_box, find_cases(real_data / "picai_labels")[:30]))
    assert len(cases) >= 4
    for case in cases:
        labels = read_labels(case, None)
        gland, theirs = (sitk.ReadImage(case.labels[key].path) for key in ("gland", "zones"))
        itks = sitk.GetArrayFromImage(sitk.Resample(theirs, gland, sitk.Transform(), sitk.sitkNearestNeighbor))
        assert np.array_equal(labels.zones.array, itks)
        assert labels.gland.array[itks > 0].mean() > 0.85

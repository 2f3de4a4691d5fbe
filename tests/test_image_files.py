import gzip
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from cohort_builders import AXIS_ORDERS, GRID, RAS, grids, noise, oriented, save, save_nifti, tilt
from hypothesis import given, settings
from hypothesis import strategies as st

from pcaunet.cohort.case import Source
from pcaunet.cohort.images import read_grid, read_image, write_image
from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume

OBLIQUE = oriented(GRID, tilt(16, 4, -3))
FORMS = [(".nii", False), (".nii.gz", True), (".mha", False), (".mha", True), (".nrrd", False), (".nrrd", True)]


def read(path, **fields):
    return read_image(Source(path=path, **fields))


def assert_same(found, expected):
    assert found.grid.matches(expected.grid)
    assert np.array_equal(found.array, expected.array)


def assert_refused(path, cause):
    with pytest.raises(CaseError, match=cause) as caught:
        read(path)
    assert caught.value.file == path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@given(grids(), st.sampled_from([*FORMS, (".mhd", False), (".mhd", True), (".nhdr", True)]))
def test_what_itk_writes_is_read_in_any_axis_order_spacing_and_obliquity(folder, grid, form):
    path = save(noise(grid), folder / f"scan{form[0]}", form[1])
    volume, warnings = read(path)
    assert_same(volume, noise(grid))
    assert volume.array.dtype == np.float32 and volume.array.flags.writeable and warnings == ()
    assert read_grid(Source(path=path)) == volume.grid


@given(grids(), st.sampled_from(["bool", "u1", "i2", ">i4", "f2", "f4"]), st.sampled_from(["a.nii", "b.nii.gz"]))
def test_a_written_mask_opens_in_itk_and_nibabel_on_the_same_grid(folder, grid, dtype, name):
    mask = Volume((noise(grid).array % 3).astype(dtype), grid)
    write_image(mask, folder / name)
    assert_same(Volume.from_sitk(sitk.ReadImage(folder / name)), mask)
    image = nib.load(folder / name)
    assert np.array_equal(np.asarray(image.dataobj).T, mask.array)
    np.testing.assert_allclose(image.get_sform(coded=True)[0], RAS @ grid.affine, atol=1e-4)
    np.testing.assert_allclose(image.get_qform(coded=True)[0], RAS @ grid.affine, atol=0.01)


@pytest.mark.parametrize("degrees", [0, 0.02, 16])
def test_each_axis_order_comes_back_from_our_own_file_and_from_a_qform(tmp_path, degrees):
    for axes in AXIS_ORDERS:
        volume = noise(oriented(GRID, tilt(degrees, 0, 0) @ axes))
        write_image(volume, tmp_path / "ours.nii.gz")
        found, warnings = read(tmp_path / "ours.nii.gz")
        assert_same(found, volume)
        assert warnings == ()
        assert_same(read(save_nifti(tmp_path / "q.nii", volume.array, qform=volume.grid.affine))[0], volume)


def test_written_bytes_do_not_depend_on_the_name_or_the_time(tmp_path):
    for name in ("Smith.nii.gz", "other.nii.gz"):
        write_image(noise(), tmp_path / name)
    content = (tmp_path / "Smith.nii.gz").read_bytes()
    assert content == (tmp_path / "other.nii.gz").read_bytes() and content[4:8] == bytes(4)
    assert len(list(tmp_path.iterdir())) == 2


def test_nifti_2_big_endian_scaled_and_metre_files_are_read(tmp_path):
    volume = noise(OBLIQUE)
    assert_same(read(save_nifti(tmp_path / "two.nii", volume.array, OBLIQUE.affine, kind=nib.Nifti2Image))[0], volume)
    metres = np.diag([1e-3, 1e-3, 1e-3, 1]) @ OBLIQUE.affine
    assert_same(read(save_nifti(tmp_path / "m.nii", volume.array, metres, xyzt_units=1))[0], volume)
    image = nib.Nifti1Image(volume.array.T, RAS @ OBLIQUE.affine, nib.Nifti1Header(endianness=">"), dtype=">i2")
    image.header.set_slope_inter(0.5, -3)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note" * 200))
    nib.save(image, tmp_path / "big.nii.gz")
    assert_same(read(tmp_path / "big.nii.gz")[0], volume.with_array(volume.array * 0.5 - 3))


@pytest.mark.parametrize(("written", "named"), [(".nii", ".nii.gz"), (".nii.gz", ".nii"), (".mha", ".MHA")])
def test_the_content_decides_the_format(tmp_path, written, named):
    assert_same(read(save(noise(), tmp_path / f"a{written}").rename(tmp_path / f"Müller b{named}"))[0], noise())


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("join", [sitk.JoinSeries, sitk.Compose])
def test_one_volume_is_taken_from_a_4d_or_vector_file(tmp_path, suffix, join):
    path = tmp_path / f"both{suffix}"
    sitk.WriteImage(join([noise(OBLIQUE, seed).to_sitk() for seed in (0, 1)]), path, useCompression=True)
    for seed in (0, 1):
        assert_same(read(path, component=seed)[0], noise(OBLIQUE, seed))
    assert_refused(path, "holds 2 volumes")
    with pytest.raises(CaseError, match="channel 2 is needed"):
        read(path, component=2)


def test_rounded_axes_are_squared_so_that_itk_opens_the_result_and_shear_is_refused(tmp_path):
    affine = OBLIQUE.affine.round(3)
    volume, _ = read(save_nifti(tmp_path / "rounded.nii", noise().array, sform=affine))
    assert volume.grid.axes.T @ volume.grid.axes == pytest.approx(np.eye(3), abs=1e-12)
    write_image(volume, tmp_path / "out.nii.gz")
    assert_same(Volume.from_sitk(sitk.ReadImage(tmp_path / "out.nii.gz")), noise(OBLIQUE))
    affine = GRID.affine.copy()
    affine[1, 2] = 3 * np.tan(np.radians(10))
    assert_refused(save_nifti(tmp_path / "sheared.nii", noise().array, sform=affine), "sheared by 10.0°")


def test_the_form_that_agrees_with_the_voxel_size_wins(tmp_path):
    volume, warnings = read(save_nifti(tmp_path / "a.nii", noise().array, OBLIQUE.affine, np.eye(4)))
    assert volume.grid.matches(OBLIQUE) and "qform was used" in warnings[0]


def test_left_and_right_in_doubt_is_refused(tmp_path):
    mirrored = np.diag([-1, 1, 1, 1]) @ GRID.affine
    assert_refused(save_nifti(tmp_path / "a.nii", noise().array, GRID.affine, mirrored), "differ in direction")
    assert_refused(save_nifti(tmp_path / "b.nii", noise().array), "no orientation")


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e300, "NaN"), (3e4, "extreme")])
def test_a_few_wild_voxels_are_filled_from_their_neighbours(tmp_path, value, word):
    ramp = np.indices(GRID.shape_zyx).sum(0) * 10.0
    holed = ramp.copy()
    holed[3, 5, 5] = holed[4, 9, 9] = value
    volume, warnings = read(save_nifti(tmp_path / "a.nii", holed, GRID.affine))
    assert np.array_equal(volume.array, ramp)
    assert len(warnings) == 1 and warnings[0].startswith("2 voxels") and word in warnings[0]


def test_a_background_of_nan_becomes_the_darkest_value(tmp_path):
    array = noise().array.astype(np.float32)
    array[:, :9] = np.nan
    volume, _ = read(save_nifti(tmp_path / "a.nii", array, GRID.affine))
    assert np.array_equal(volume.array, np.nan_to_num(array, nan=np.nanmin(array)))


@pytest.mark.parametrize("value", [0.0, 7.0, np.nan])
def test_a_blank_image_is_refused(tmp_path, value):
    assert_refused(save_nifti(tmp_path / "a.nii", np.full(GRID.shape_zyx, value), GRID.affine), "blank")


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_single_slice_is_refused(tmp_path, suffix):
    sitk.WriteImage(noise().to_sitk()[:, :, 3], tmp_path / f"a{suffix}")
    assert_refused(tmp_path / f"a{suffix}", "single slice")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1\n", "LFS"), (b"<html>" * 200, "not a NIfTI")],
)
def test_a_file_that_is_no_image_is_refused_with_the_cause(tmp_path, content, cause):
    assert_refused(tmp_path / "a.nii.gz", "does not exist")
    (tmp_path / "a.nii.gz").write_bytes(content)
    assert_refused(tmp_path / "a.nii.gz", cause)


@pytest.mark.parametrize(("suffix", "compressed"), FORMS)
@pytest.mark.parametrize("missing_bytes", [12, 3000])
def test_a_truncated_file_is_refused(tmp_path, suffix, compressed, missing_bytes):
    path = save(noise(), tmp_path / f"a{suffix}", compressed)
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    assert_refused(path, "truncated")


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_flipped_bit_in_compressed_voxels_is_refused(tmp_path, suffix):
    path = save(noise(), tmp_path / f"a{suffix}", compressed=True)
    whole = path.read_bytes()
    for offset in range(-2000, -1980):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 4]) + whole[offset + 1 :])
        assert_refused(path, "damaged|truncated")


@pytest.mark.parametrize("skipped", [-1, 6])
def test_an_old_style_metaimage_header_is_read_as_itk_reads_it(tmp_path, skipped):
    (tmp_path / "a b.raw").write_bytes(b"prefix" + noise().array.astype(">u2").tobytes())
    lines = ["NDims = 3", "DimSize = 20 18 8", "ElementSpacing = 0.5 0.6 3", "Position = 1 2 3"]
    lines += ["Orientation = 0 1 0 0 0 1 1 0 0", "ElementByteOrderMSB = True", f"HeaderSize = {skipped}"]
    (tmp_path / "a.mhd").write_text("\n".join([*lines, "ElementType = MET_USHORT", "ElementDataFile = a b.raw\n"]))
    assert_same(read(tmp_path / "a.mhd")[0], Volume.from_sitk(sitk.ReadImage(tmp_path / "a.mhd")))


@pytest.mark.parametrize("rank", [b"39", b"3000000", b"-3", b"inf"])
def test_a_metaimage_header_with_an_absurd_rank_is_refused(tmp_path, rank):
    path = save(noise(), tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = " + rank))
    assert_refused(path, "damaged")


def test_a_detached_header_lists_and_needs_its_data_file(tmp_path):
    path = save(noise(), tmp_path / "a.mhd")
    assert Source(path=path).files() == (path, tmp_path / "a.raw")
    (tmp_path / "a.raw").unlink()
    assert_refused(path, r"a\.raw' is missing")


def test_a_header_that_claims_terabytes_is_refused_before_any_allocation(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 3000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1024)))
    path = save(noise(), tmp_path / "a.mha")
    path.write_bytes(path.read_bytes().replace(b"20 18 8", b"30000 30000 3000"))
    tracemalloc.start()
    for name in ("a.nii.gz", "a.mha"):
        assert_refused(tmp_path / name, "30000×30000×3000 voxels, above the limit")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**22


@settings(max_examples=300)
@given(st.sampled_from(FORMS), st.dictionaries(st.integers(0, 420), st.integers(0, 255), min_size=1, max_size=6))
def test_a_damaged_file_gives_a_usable_image_or_our_own_error(folder, form, damage):
    path = save(noise(Grid((8, 8, 4), (1.0, 1.0, 3.0))), folder / f"damaged{form[0]}", form[1])
    content = bytearray(path.read_bytes())
    for offset, byte in damage.items():
        content[offset] = byte
    path.write_bytes(content)
    try:
        volume, _ = read(path)
    except CaseError as error:
        assert error.file == path and str(error).encode()
    else:
        assert np.isfinite(volume.array).all() and np.isfinite(volume.grid.affine).all()


def test_reading_nifti_imports_no_heavy_library(tmp_path):
    save(noise(), tmp_path / "a.nii.gz")
    (tmp_path / "cases.csv").write_text("case_id,t2w\na,a.nii.gz\n")
    script = (
        "import sys; from pcaunet.cohort import find, images, labels;"
        "images.read_image(find.find_cases(sys.argv[1])[0].images['t2w']);"
        "sys.exit(', '.join({'highdicom', 'openpyxl', 'pandas', 'torch'} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True).stderr == ""

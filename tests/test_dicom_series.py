import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_builders import (
    ADC,
    B_VALUE_WRITERS,
    DWI_GRID,
    T2W,
    T2W_GRID,
    adc_map,
    dwi,
    enhanced,
    item,
    load,
    only_case,
    reasons,
    save,
    signal,
    slices,
)
from hypothesis import given
from hypothesis import strategies as st
from pydicom import dcmread, uid

from pcaunet.cohort.case import Case, ReadOptions, Source
from pcaunet.cohort.dicom.find import find_series, find_studies
from pcaunet.cohort.dicom.pixels import read_stack
from pcaunet.cohort.dicom.quick import read_elements
from pcaunet.cohort.dicom.tags import DicomFile
from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.loading import load_scan
from pcaunet.scan import CHANNELS

SAGITTAL = replace(T2W_GRID, direction=(0, 0, -1, 1, 0, 0, 0, -1, 0))
CALCULATED = {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "CALC_BVALUE"]}


def ids(folder):
    return [case_id for case_id, _ in find_studies(folder, ReadOptions())]


def test_a_series_is_read_as_itk_reads_it(tmp_path):
    save(tmp_path, slices(1, "anatomy")[::-1])
    theirs = Volume.from_sitk(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path / "SE1")))
    ours = load(tmp_path, ["t2w"]).t2w
    assert ours.grid.matches(theirs.grid) and ours.grid.matches(T2W_GRID)
    np.testing.assert_array_equal(ours.array, theirs.array)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("vendor", B_VALUE_WRITERS)
def test_each_vendors_shuffled_dwi_is_split_by_b_value_and_fitted(tmp_path, vendor, syntax):
    save(tmp_path, slices(1, "a"), dwi(2, "b", vendor=vendor), syntax=syntax)
    scan = load(tmp_path)
    assert scan.provenance["adc"]["fitted_b_values"] == [0, 400, 800]
    np.testing.assert_allclose(scan.images["adc"].array, ADC, atol=1)
    np.testing.assert_allclose(scan.images["hbv"].array, signal(1400), rtol=1e-3)
    assert scan.images["adc"].grid.matches(DWI_GRID) and not scan.warnings


@pytest.mark.parametrize("pack", [list, enhanced])
def test_stray_b_values_and_slopes_that_differ_by_frame(tmp_path, pack):
    frames = dwi(2, b_values=(50, 800))
    for index, frame in enumerate(frames):
        frame.DiffusionBValue += index % 3 - 1
        frame.RescaleSlope, frame.RescaleIntercept = 0.5 + index / 8, -3
        frame.PixelData = np.rint((frame.pixel_array + 3) / frame.RescaleSlope).astype(np.uint16).tobytes()
    save(tmp_path, pack(slices(1, "a")[::-1]), pack(frames))
    scan = load(tmp_path)
    np.testing.assert_array_equal(scan.t2w.array, T2W)
    np.testing.assert_allclose(scan.images["adc"].array, ADC, rtol=5e-3)


def test_directions_are_combined_into_the_trace(tmp_path):
    frames = dwi(2, b_values=(0,))
    for factor in (0.5, 1, 2):
        frames += slices(2, "", signal(800) * factor, DWI_GRID, DiffusionBValue=800)
    save(tmp_path, slices(1, "a"), frames)
    np.testing.assert_allclose(load(tmp_path).images["adc"].array, ADC, atol=1)


def test_one_series_for_each_b_value_is_one_acquisition(tmp_path):
    save(tmp_path, slices(1, "a"), dwi(2, b_values=(50,)), dwi(3, b_values=(800,)))
    np.testing.assert_allclose(load(tmp_path).images["adc"].array, ADC, atol=1)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.DeflatedExplicitVRLittleEndian])
def test_syntaxes_that_pydicom_writes(tmp_path, syntax):
    frames = slices(1, "a")
    for frame in frames if syntax.is_compressed else ():
        frame.compress(syntax)
    save(tmp_path, frames, syntax=None if syntax.is_compressed else syntax)
    np.testing.assert_array_equal(load(tmp_path, ["t2w"]).t2w.array, T2W)


@pytest.mark.parametrize(("compressor", "syntax"), [("JPEG", uid.JPEGLosslessSV1), ("JPEG2000", uid.JPEG2000Lossless)])
def test_syntaxes_that_gdcm_writes(tmp_path, compressor, syntax):
    array = np.random.default_rng(0).integers(-50, 2000, (3, 40, 36)).astype(np.int16)
    frames = slices(1, "a", array, replace(T2W_GRID, size_xyz=(36, 40, 3)), RescaleSlope=0.25, RescaleIntercept=7)
    for frame, values in zip(frames, array, strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / ".x.dcm", useCompression=True, compressor=compressor)
        packed = dcmread(tmp_path / ".x.dcm")
        frame["PixelData"], frame.file_meta, frame.PixelRepresentation = packed["PixelData"], packed.file_meta, 1
        assert frame.file_meta.TransferSyntaxUID == syntax
    save(tmp_path, frames)
    np.testing.assert_array_equal(load(tmp_path, ["t2w"]).t2w.array, array / 4 + 7)


def test_files_without_a_preamble_and_copies_of_files(tmp_path):
    for index, frame in enumerate(slices(1, "a")):
        del frame.file_meta
        frame.save_as(tmp_path / f"{index}", implicit_vr=True, little_endian=True)
    shutil.copy(tmp_path / "3", tmp_path / "3 (copy)")
    np.testing.assert_array_equal(load(tmp_path, ["t2w"]).t2w.array, T2W)


def test_a_missing_slice_is_interpolated_in_place_with_a_warning(tmp_path):
    save(tmp_path, slices(1, "a"))[5].unlink()
    scan = load(tmp_path, ["t2w"])
    assert scan.t2w.grid.matches(T2W_GRID) and "slice 6 of 8 is missing" in scan.warnings[0]
    np.testing.assert_array_equal(scan.t2w.array[[4, 5, 7]], [T2W[4], (T2W[4] + T2W[6]) / 2, T2W[7]])


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ([(z, 0, 0) for z in (0, 1, 2, 5, 6, 7, 8, 9)], "slices 4, 5 of 10 are missing"),
        ([(z, 0, 0) for z in (0, 1, 2, 3, 4.4, 5.8, 7.2, 8.2)], "unevenly spaced"),
        ([(z, z / 3, 0) for z in range(8)], "sheared"),
    ],
)
def test_slices_that_do_not_stack_are_refused(tmp_path, places, cause):
    frames = slices(1, "a")
    for frame, place in zip(frames, places, strict=True):
        frame.ImagePositionPatient = T2W_GRID.position_mm(place).round(4).tolist()
    save(tmp_path, frames)
    with pytest.raises(CaseError, match=cause):
        load(tmp_path, ["t2w"])


def test_later_decoys_are_passed_over_each_with_its_reason(tmp_path):
    pelvis = T2W_GRID.centred(T2W_GRID.centre_mm, T2W_GRID.size_xyz, (16, 19, 4))
    tensor = DWI_GRID.centred(DWI_GRID.centre_mm, DWI_GRID.size_xyz, (3.5, 3.5, 4))
    far = DWI_GRID.centred((0, 0, 300), DWI_GRID.size_xyz, DWI_GRID.spacing_mm)
    decoys = {
        "several planes": slices(10, "t2 tra")[:4] + slices(10, "t2 tra", grid=SAGITTAL)[:4],
        "not axial": slices(11, "t2 tra", grid=SAGITTAL),
        "neither": slices(12, "t2 tra", EchoTime=10, RepetitionTime=500),
        "gradient-echo": slices(13, "t2 tra", ScanningSequence="GR"),
        "fat suppression": slices(14, "t2 tra", ScanOptions="FS"),
        "wider field": slices(15, "t2 tra", grid=pelvis),
        "single-shot": slices(16, "t2 tra", SequenceName="*h2d1_205"),
        "derived images": slices(17, "t2 tra", ImageType=["DERIVED", "SECONDARY", "MPR"]),
        "magnitude": slices(18, "t2 tra", ImageType=["ORIGINAL", "PRIMARY", "P"]),
        "exponential": adc_map(19, "Exponential Apparent Diffusion Coefficient", ImageType=["DERIVED", "SECONDARY"]),
        "mosaic": dwi(20, grid=tensor, ImageType=["ORIGINAL", "PRIMARY", "DIFFUSION", "NONE", "MOSAIC"]),
        "another acquisition": adc_map(21, grid=tensor),
        "does not cover": dwi(22, grid=far),
        "single directions": dwi(23, b_values=(0, *[1000] * 6), AcquisitionTime="1100"),
        "than series 3": adc_map(24, AcquisitionTime="1100"),
    }
    save(tmp_path, slices(2, "x"), dwi(3, "y"), adc_map(4, "z"), *decoys.values())
    study = only_case(tmp_path).dicom
    assert (study.t2w.series, {stack.series for stack in study.dwi}, study.adc.series) == (2, {3}, 4)
    assert not study.high_b
    for words, frames in decoys.items():
        assert words in reasons(study)[frames[0].SeriesNumber]


def test_a_later_t2w_of_the_spine_is_passed_over(tmp_path):
    spine = T2W_GRID.centred((3, 40, 200), T2W_GRID.size_xyz, T2W_GRID.spacing_mm)
    save(tmp_path, slices(1, "a"), dwi(2), slices(3, "a", grid=spine))
    study = only_case(tmp_path).dicom
    assert study.t2w.series == 1 and "no diffusion images over it" in reasons(study)[3]


def test_a_series_for_each_b_value_beats_a_dwi_of_the_whole_pelvis(tmp_path):
    pelvis = DWI_GRID.centred(DWI_GRID.centre_mm, DWI_GRID.size_xyz, (30, 30, 6))
    save(tmp_path, slices(1, "a"), dwi(2, b_values=(50,)), dwi(3, b_values=(800,)), dwi(4, grid=pelvis))
    assert [stack.series for stack in only_case(tmp_path).dicom.dwi] == [2, 3]


@pytest.mark.parametrize("tags", [{}, CALCULATED], ids=["acquired", "calculated"])
def test_the_prostates_own_adc_and_high_b_beat_a_multi_b_dwi_of_the_whole_pelvis(tmp_path, tags):
    pelvis = DWI_GRID.centred(DWI_GRID.centre_mm, DWI_GRID.size_xyz, (30, 30, 6))
    wide = dwi(4, b_values=(0, 800, 1400), grid=pelvis), adc_map(5, grid=pelvis)
    save(tmp_path, slices(1, "a"), adc_map(2), dwi(3, b_values=(1400,), **tags), *wide)
    scan = load(tmp_path)
    assert [scan.provenance[channel]["series"] for channel in CHANNELS] == [1, 2, 3]
    assert load(tmp_path, series={"dwi": 4}).provenance["adc"]["series"] == 5


def test_a_sagittal_3d_t2w_serves_where_there_is_no_axial_one(tmp_path):
    save(tmp_path, slices(1, "t2 sag", grid=SAGITTAL))
    assert "no axial T2W" in only_case(tmp_path).dicom.problem[0]
    save(tmp_path / "more", slices(2, "t2 space", grid=SAGITTAL.centred((0, 0, 0), SAGITTAL.size_xyz, (1, 1, 1))))
    assert only_case(tmp_path).dicom.t2w.series == 2
    save(tmp_path / "most", slices(3, "t2 tra"))
    study = only_case(tmp_path).dicom
    assert (study.t2w.series, study.warnings) == (3, ())


def test_of_two_acquisitions_the_later_is_taken_with_its_own_maps(tmp_path):
    high = [dwi(number, b_values=(1400,), **CALCULATED) for number in (5, 8)]
    save(tmp_path, slices(1, "a"), slices(2, "a"), dwi(3), adc_map(4), dwi(6), adc_map(7), *high)
    scan = load(tmp_path)
    assert [scan.provenance[channel]["series"] for channel in CHANNELS] == [2, 7, 8]
    assert "several axial T2W" in scan.warnings[0]
    scan = load(tmp_path, series={"t2w": 1, "dwi": "3"})
    assert [scan.provenance[channel]["series"] for channel in CHANNELS] == [1, 4, 5]
    assert not scan.warnings and "Secret" not in str(scan.provenance) and str(tmp_path) not in str(scan.provenance)


def test_a_calculated_image_at_another_b_is_replaced_whatever_its_name(tmp_path):
    save(tmp_path, slices(1, "a"), dwi(3), adc_map(4), dwi(5, "calc b1400", b_values=(1000,), **CALCULATED))
    scan, named = load(tmp_path), load(tmp_path, series={"hbv": "calc"})
    np.testing.assert_allclose(scan.images["hbv"].array, signal(1400), rtol=1e-3)
    assert [(one["series"], one["reason"][:17]) for one in scan.provenance["passed_over"]] == [(5, "it is at b = 1000")]
    assert named.high_b == 1000 and "at b = 1000, is used" in named.warnings[0]
    assert load(tmp_path, plan=DiffusionPlan(high_b=1000)).provenance["hbv"]["series"] == 5


def test_a_high_b_acquired_on_its_own_is_taken_but_not_fitted(tmp_path):
    save(tmp_path, slices(1, "a"), dwi(3), dwi(5, b_values=(0, 1400), EchoTime=80))
    provenance = load(tmp_path).provenance
    assert (provenance["adc"]["series"], provenance["hbv"]["series"], provenance["hbv"]["made"]) == (3, 5, "given")


def test_an_adc_map_inside_the_dwi_series(tmp_path):
    inside = adc_map(3, array=ADC + 9, DiffusionBValue=800, ImageType=["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED", "ADC"])
    save(tmp_path, slices(1, "a"), dwi(3, vendor="philips") + inside)
    scan = load(tmp_path)
    np.testing.assert_array_equal(scan.images["adc"].array, ADC + 9)
    np.testing.assert_allclose(scan.images["hbv"].array, signal(1400), rtol=1e-3)


def test_a_map_with_a_weighted_images_tags_is_no_high_b_image(tmp_path):
    save(tmp_path, slices(1, "a"), dwi(3, "DWI for ADC"), slices(4, "ADC", ADC, DWI_GRID, DiffusionBValue=1400))
    study = only_case(tmp_path).dicom
    assert study.chosen_series() == {"t2w": [1], "dwi": [3], "adc": [4], "hbv": []}


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_the_quick_reader_agrees_with_pydicom_around_nested_sequences(tmp_path, syntax):
    frame = slices(1, "Prostata übersicht", SpecificCharacterSet="ISO_IR 192", ImageComments="x" * 9000)[0]
    frame.ReferencedImageSequence = [item(SeriesNumber=5, ReferencedImageSequence=[item(Rows=1)]), item(Rows=2)]
    frame.IconImageSequence = [item(Rows=3, BitsAllocated=16, PixelData=b"icon")]
    for element in frame.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = element.value[0].is_undefined_length_sequence_item = True
    [path] = save(tmp_path, [frame], syntax=syntax)
    ours, theirs = read_elements(path, pixels=True), dcmread(path)
    assert {tag for tag in ours if tag >> 16 > 2} == set(theirs.keys())
    assert all(ours[tag][1] == (raw.value or b"") for tag, raw in theirs.items() if raw.is_raw)
    assert DicomFile(path).tags.free_text("SeriesDescription") == "Prostata übersicht"


def test_a_last_slice_with_half_a_header_is_not_lost_in_silence(tmp_path):
    path = save(tmp_path, slices(1, "a"))[-1]
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.index(b"\x28\x00\x02\x00US")])
    assert "1 of the DICOM files" in load(tmp_path, ["t2w"]).warnings[0]


def test_the_user_can_name_a_series_that_the_tags_reject(tmp_path):
    save(tmp_path, slices(1, "Odd sequence", ScanningSequence="GR"))
    with pytest.raises(CaseError, match=r"no axial T2W.*Odd sequence.*gradient-echo.*--series"):
        load(tmp_path, ["t2w"])
    with pytest.raises(CaseError, match="no series matches --series t2w=9"):
        load(tmp_path, ["t2w"], series={"t2w": 9})
    with pytest.raises(CaseError, match="no series that gives the ADC"):
        load(tmp_path, series={"t2w": 1})
    np.testing.assert_array_equal(load(tmp_path, ["t2w"], series={"t2w": "odd*"}).t2w.array, T2W)


def test_series_folders_serve_as_a_manifests_images(tmp_path):
    save(tmp_path, slices(1, "a"), dwi(2))
    case = Case(
        case_id="", patient="", images={"t2w": Source(path=tmp_path / "SE1")}, dwi=[Source(path=tmp_path / "SE2")]
    )
    np.testing.assert_allclose(load_scan(case, CHANNELS, DiffusionPlan()).images["adc"].array, ADC, atol=1)
    with pytest.raises(CaseError, match="holds the b-values 0, 400, 800"):
        find_series(tmp_path / "SE2")


def test_cases_are_named_after_their_folders_and_grouped_by_patient(tmp_path):
    save(tmp_path / "one" / "DICOM" / "2020-01-31", slices(1, "a", patient="A"))
    for date in ("20200131", "20210131"):
        save(tmp_path / "two" / date, slices(1, "a", patient="B", study=date))
    (one, first), (early, second), (late, third) = find_studies(tmp_path, ReadOptions())
    assert one == "one" and early != late and early[:4] == late[:4] == "two_"
    assert first.patient != second.patient == third.patient
    assert ids(tmp_path / "one") == ["one"] and ids(tmp_path / "two") == [early, late]


def test_copies_of_a_study_and_anonymous_patients_stay_apart(tmp_path):
    save(tmp_path / "a", slices(1, "t2", patient="Anonymous"), dwi(2, patient="Anonymous"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(tmp_path / "c", slices(1, "t2", patient="Anonymous", study="other"))
    found = dict(find_studies(tmp_path, ReadOptions()))
    assert list(found) == ["a", "b", "c"] and found["a"].patient != found["c"].patient
    assert all(path.is_relative_to(tmp_path / "b") for path in found["b"].files())


def test_no_study_is_dropped_in_silence(tmp_path):
    save(tmp_path / "good", slices(1, "a", patient="A"))
    save(tmp_path / "no t2w", dwi(2, patient="B"))
    (tmp_path / "empty files").mkdir()
    (tmp_path / "empty files" / "1.dcm").touch()
    (tmp_path / "good" / "notes.txt").write_text("no DICOM")
    found = dict(find_studies(tmp_path, ReadOptions()))
    assert found["good"].problem is None and not found["good"].warnings
    assert "no axial T2W" in found["no t2w"].problem[0] and "cannot be read" in found["empty files"].problem[0]


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    frames = slices(1, "a")
    for frame in frames:
        frame.Rows = frame.Columns = 60_000
    save(tmp_path, frames)
    with pytest.raises(CaseError, match="above the limit"):
        load(tmp_path, ["t2w"])


def test_a_damaged_file_raises_only_our_error(tmp_path):
    path = save(tmp_path, slices(1, "a"))[2]
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(CaseError, match=f"cut short.*{path.name}"):
        load(tmp_path, ["t2w"])

    @given(st.integers(0, len(whole) - T2W[0].size * 2), st.binary(min_size=1, max_size=4), st.booleans())
    def survives(place, junk, cut):
        path.write_bytes(whole[:place] + junk + (b"" if cut else whole[place + len(junk) :]))
        for case_id, study in find_studies(tmp_path, ReadOptions()):
            try:
                scan = load_scan(Case(case_id=case_id, patient="", dicom=study), ["t2w"], DiffusionPlan())
            except CaseError:
                continue
            assert scan.t2w.grid.matches(T2W_GRID)

    survives()


def test_the_real_studies_give_their_series_and_the_scanners_maps(real_data):
    found = dict(find_studies(real_data / "dicom" / "prostatex", ReadOptions()))
    chosen = {
        name: [one.t2w.series, one.dwi[0].series, one.adc.series, one.high_b[0].series] for name, one in found.items()
    }
    assert chosen == {"ProstateX-0000": [4, 6, 7, 8], "ProstateX-0001": [10, 7, 8, 9]}
    for name, study in found.items():
        case = Case(case_id=name, patient="", dicom=study)
        theirs = load_scan(case, CHANNELS, DiffusionPlan(high_b=1000))
        ours = load_scan(case, CHANNELS, DiffusionPlan(high_b=1000, adc_source="fitted", hbv_source="synthesised"))
        for channel, lowest in (("adc", 0.99), ("hbv", 0.97)):
            assert theirs.provenance[channel]["made"] == "given"
            grid = theirs.images[channel].grid
            box = grid.box_over(Grid.centred(grid, grid.centre_mm, (30, 30, 10), grid.spacing_mm))
            given_map, fitted = (scan.images[channel].cropped(box).array for scan in (theirs, ours))
            assert np.corrcoef(given_map[given_map > 0], fitted[given_map > 0])[0, 1] >= lowest


def test_the_real_missing_slice_is_caught(real_data):
    volume, warnings = read_stack(find_series(real_data / "dicom" / "missing_slice"))
    whole, _ = read_stack(only_case(real_data / "dicom" / "prostatex" / "ProstateX-0000").dicom.high_b[0])
    assert volume.grid.matches(whole.grid) and "slice 14 of 19 is missing" in warnings[0]
    assert np.flatnonzero((volume.array != whole.array).any((1, 2))).tolist() == [13]

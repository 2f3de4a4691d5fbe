import shutil
import subprocess

import highdicom as hd
import numpy as np
import pytest
from dicom_builders import DWI_GRID, T2W_GRID, enhanced, item, load, only_case, reasons, rewrite, save, slices
from hypothesis import given
from hypothesis.extra.numpy import arrays
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes
from skimage.measure import grid_points_in_poly

from pcaunet.cohort.case import Case, ReadOptions, Source
from pcaunet.cohort.dicom.find import find_series
from pcaunet.cohort.dicom.labels import read_structures
from pcaunet.cohort.dicom.pixels import read_stack
from pcaunet.cohort.structures import structure_of
from pcaunet.errors import CaseError
from pcaunet.geometry import Volume
from pcaunet.prediction import Detection, Prediction
from pcaunet.reporting import dicom_objects
from pcaunet.reporting.dicom_contours import trace
from pcaunet.reporting.dicom_export import write_dicom

ZONES = np.zeros(T2W_GRID.shape_zyx, np.uint8)
ZONES[1:7, 3:17, 4:20] = 1
ZONES[2:6, 6:12, 8:15] = 2
CANDIDATES = np.zeros_like(ZONES)
CANDIDATES[3:5, 13:16, 5:9], CANDIDATES[4, 1, 22], CANDIDATES[6, 5:7, 10:12] = 1, 2, 3
EXPECTED = {"gland": ZONES > 0, "zones": ZONES, "lesion": np.isin(CANDIDATES, (1, 2))}


def export(study, out, kinds=("seg", "rtstruct"), *, anatomy=True, threshold=0.5, simulated=False, case=None):
    scan = load(study, ["t2w"])
    gland, zones, candidates = (
        Volume(array.astype(np.uint8), T2W_GRID).cropped([[1, 7], [1, 18], [2, 23]])
        for array in (ZONES > 0, ZONES, CANDIDATES)
    )
    detection = Detection(candidates=candidates, scores=(0.9, 0.6, 0.2), threshold=threshold, calibrated=False)
    masks = {"gland": gland, "zones": zones} if anatomy else {}
    prediction = Prediction(scan=scan, grid=gland.grid, probabilities={}, detection=detection, **masks)
    return write_dicom(prediction, case or only_case(study), kinds, out, model_identity="abc", simulated=simulated)


def area(polygon):
    y, x = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def rtstruct(path, like, grid=T2W_GRID, **regions):
    """Each region is a list of rectangles: slice, first and last row, first and last column."""
    series = item(SeriesInstanceUID=like.SeriesInstanceUID)
    frame = item(
        FrameOfReferenceUID=like.FrameOfReferenceUID,
        RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])],
    )
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage, SOPInstanceUID=uid.generate_uid(), SeriesInstanceUID=uid.generate_uid(),
        StudyInstanceUID=like.StudyInstanceUID, PatientID=like.PatientID, Modality="RTSTRUCT", SeriesNumber=99,
        ReferencedFrameOfReferenceSequence=[frame], StructureSetROISequence=[], ROIContourSequence=[],
    )  # fmt: skip
    for number, (name, rectangles) in enumerate(regions.items(), start=1):
        corners = [[(z, a, c), (z, a, d), (z, b, d), (z, b, c)] for z, a, b, c, d in rectangles]
        points = [grid.position_mm(some).round(3).ravel().tolist() for some in corners]
        contours = [item(ContourGeometricType="CLOSED_PLANAR", ContourData=some) for some in points]
        dataset.StructureSetROISequence.append(item(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.insert(0, item(ReferencedROINumber=number, ContourSequence=contours))
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


@given(arrays(bool, (9, 9)) | arrays(np.uint8, (9, 9)).map(lambda values: values % 5 > 0))
def test_contours_enclose_exactly_the_voxels_of_any_mask(mask):
    polygons = trace(mask)
    np.testing.assert_array_equal(sum((grid_points_in_poly(mask.shape, one) for one in polygons), 0 * mask), mask)
    assert sum(map(area, polygons)) == pytest.approx(mask.sum(), rel=0.013)


def test_contours_keep_holes_and_islands_in_holes():
    for mask in np.random.default_rng(0).random((20, 15, 15)) < np.linspace(0.5, 0.9, 20)[:, None, None]:
        np.testing.assert_array_equal(sum(grid_points_in_poly(mask.shape, one) for one in trace(mask)), mask)


@pytest.mark.parametrize(
    "arrange",
    [lambda frames: frames[::-1], lambda frames: enhanced(frames[::-1]), lambda frames: frames[:3] + frames[4:]],
    ids=["classic", "enhanced", "missing slice"],
)
def test_exports_read_back_exactly(tmp_path, arrange):
    save(tmp_path / "in", arrange(slices(1, "a", SliceThickness=3.5)))
    seg, rt = export(tmp_path / "in", tmp_path / "out")
    for path in (seg, rt):
        masks = read_structures(path, ReadOptions(), T2W_GRID)
        np.testing.assert_equal({key: mask.array for key, mask in masks.items()}, EXPECTED)
    theirs = hd.seg.segread(seg).get_volume()
    assert theirs.array.shape[-1] == 5
    index = np.rint(T2W_GRID.index_zyx(theirs.map_indices_to_reference(np.argwhere(theirs.array[..., 2]))))
    assert sorted(index.tolist()) == np.argwhere(ZONES == 2).tolist()


def test_exports_refer_to_the_t2w_and_say_what_they_are(tmp_path):
    frames = slices(1, "a", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    save(tmp_path / "in", frames)
    seg, rt = map(dcmread, export(tmp_path / "in", tmp_path / "out", simulated=True))
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == frames[0].SeriesInstanceUID
    images = [
        contour.ContourImageSequence[0].ReferencedSOPInstanceUID for contour in rt.ROIContourSequence[0].ContourSequence
    ]
    assert images == [frame.SOPInstanceUID for frame in frames[1:7]]
    assert [one.RTROIInterpretedType for one in rt.RTROIObservationsSequence] == ["ORGAN"] * 3 + ["GTV"] * 2
    assert rt.ApprovalStatus == "UNAPPROVED" and {one.SegmentAlgorithmType for one in seg.SegmentSequence} == {
        "AUTOMATIC"
    }
    for dataset in (seg, rt):
        assert (dataset.PatientName, dataset.StudyInstanceUID) == ("Müller^Jörg", frames[0].StudyInstanceUID)
        assert "research only, SIMULATED" in dataset.SeriesDescription


def test_the_codes_are_those_of_the_standard():
    ours = (dicom_objects.PROSTATE, dicom_objects.PERIPHERAL_ZONE, dicom_objects.TRANSITION_ZONE, dicom_objects.LESION)
    known = codes.SCT
    assert ours == (known.Prostate, known.PeripheralZoneOfTheProstate, known.TransitionZoneOfTheProstate, known.Lesion)


def test_a_prediction_with_nothing_in_it_is_exported_as_a_negative(tmp_path):
    save(tmp_path / "in", slices(1, "a"))
    for path in export(tmp_path / "in", tmp_path / "out", anatomy=False, threshold=1):
        assert not read_structures(path, ReadOptions(), T2W_GRID)["lesion"].array.any()


def test_a_case_from_image_files_cannot_be_exported(tmp_path):
    save(tmp_path, slices(1, "a"))
    case = Case(case_id="a", patient="", images={"t2w": Source(path=tmp_path / "a.nii.gz")})
    with pytest.raises(CaseError, match="leave out --dicom"):
        export(tmp_path, tmp_path / "out", case=case)


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
def test_dciodvfy_finds_no_error(tmp_path):
    save(tmp_path / "in", slices(1, "a", BodyPartExamined="PROSTATE"))
    for path in export(tmp_path / "in", tmp_path / "out"):
        report = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
        assert report and [line for line in report.splitlines() if line.startswith("Error")] == []


def test_our_own_export_is_no_label_until_it_is_approved(tmp_path):
    save(tmp_path, slices(1, "a"))
    _, rt = export(tmp_path, tmp_path / "out")
    rewrite(rt, Manufacturer="A planning system")
    study = only_case(tmp_path).dicom
    assert not study.label_files() and "not labels" in reasons(study)[9902]
    rewrite(rt, ApprovalStatus="APPROVED")
    assert only_case(tmp_path).dicom.label_files() == [rt]


def test_the_t2w_that_labels_refer_to_beats_a_later_one(tmp_path):
    first = slices(1, "a")
    save(tmp_path, first, slices(2, "a"))
    rtstruct(tmp_path / "rs", first[0], Prostate=[(2, 3, 9, 4, 8)])
    study = only_case(tmp_path).dicom
    assert study.t2w.series == 1 and list(read_structures(study, ReadOptions(), T2W_GRID)) == ["gland"]


def test_contours_through_centres_and_nested_holes_in_any_axis_order(tmp_path):
    rectangles = [(2, 3, 12, 4, 15), (2, 5.5, 8.5, 6.5, 9.5), (5, 3, 4, 4, 5)]
    path = rtstruct(tmp_path / "rs", slices(1, "a")[0], GTV_1=rectangles, Bladder=[(1, 0, 5, 0, 5)])
    expected = Volume(np.zeros(T2W_GRID.shape_zyx, np.uint8), T2W_GRID)
    expected.array[2, 3:13, 4:16] = expected.array[5, 3:5, 4:6] = 1
    expected.array[2, 6:9, 7:10] = 0
    for turned in (expected, expected.turned_towards(np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]]))):
        np.testing.assert_array_equal(read_structures(path, ReadOptions(), turned.grid)["lesion"].array, turned.array)


def test_contours_in_other_planes_are_placed_by_position(tmp_path):
    straight = type(T2W_GRID)((1, 1, 1), (1, 1, 1)).centred(T2W_GRID.centre_mm, (1, 1, 1), (1, 1, 2))
    path = rtstruct(tmp_path / "rs", slices(1, "a")[0], straight, prostate=[(z, -9, 9, -9, 9) for z in range(-4, 5)])
    position_mm = T2W_GRID.position_mm(np.moveaxis(np.indices(T2W_GRID.shape_zyx), 0, -1))
    distance_mm = np.abs(position_mm - T2W_GRID.centre_mm).max(-1)
    gland = read_structures(path, ReadOptions(), T2W_GRID)["gland"].array
    assert gland[distance_mm < 8.7].all() and not gland[distance_mm > 9.3].any()


def test_unknown_names_need_a_mapping_and_rival_glands_a_choice(tmp_path):
    like = slices(1, "a")[0]
    path = rtstruct(tmp_path / "a", like, CTV_60=[(2, 3, 9, 4, 8)], Rim=[(2, 8, 9, 4, 8)])
    with pytest.raises(CaseError, match="'CTV_60', 'Rim'"):
        read_structures(path, ReadOptions(), T2W_GRID)
    options = ReadOptions(structures={"ctv*": "gland", "RIM": "pz"})
    assert np.bincount(read_structures(path, options, T2W_GRID)["zones"].array.ravel())[1:].tolist() == [10, 25]
    with pytest.raises(CaseError, match="outside the scan"):
        read_structures(path, options, DWI_GRID.centred((0, 0, 200), (9, 9, 9), (1, 1, 1)))
    rtstruct(tmp_path / "b", like, Prostate=[(3, 3, 9, 4, 8)])
    with pytest.raises(CaseError, match="several DICOM files outline the gland"):
        read_structures(tmp_path, options, T2W_GRID)


def test_usual_names():
    names = {
        "gland": ["Prostate", "WholeGland", "prostate_MR"],
        "pz": ["PZ", "Peripheral zone of the prostate"],
        "tz": ["Transition zone", "central_gland"],
        "lesion": ["Lesion 2", "GTVp", "TumorROI_PZ_1", "DIL"],
        None: ["NormalROI_PZ_1", "PTV_Prostate", "Prostate+5mm", "GTVn", "Prostatic urethra"],
    }
    assert {kind: [name for name in some if structure_of((name,), {}) == kind] for kind, some in names.items()} == names


def test_the_real_ge_seg_lands_where_highdicom_puts_it(real_data):
    folder = real_data / "dicom" / "ge_adc_with_seg"
    grid = read_stack(find_series(folder / "ADC"))[0].grid
    masks = read_structures(folder / "seg", ReadOptions(), grid)
    headers = sorted(map(dcmread, (folder / "ADC").iterdir()), key=lambda header: header.ImagePositionPatient[2])
    seg = hd.seg.segread(folder / "seg" / "1-1.dcm")
    theirs = seg.get_pixels_by_source_instance(
        [header.SOPInstanceUID for header in headers],
        ignore_spatial_locations=True,
        assert_missing_frames_are_empty=True,
    )
    by_name = dict(
        zip((one.SegmentDescription for one in seg.SegmentSequence), np.moveaxis(theirs, -1, 0), strict=True)
    )
    np.testing.assert_array_equal(masks["gland"].array, by_name["WholeGland"])
    np.testing.assert_array_equal(masks["zones"].array == 1, by_name["PeripheralZone"])
    np.testing.assert_array_equal(masks["lesion"].array, by_name["TumorROI_PZ_1"])

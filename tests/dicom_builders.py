"""Small DICOM studies as several vendors write them, with voxels that a test can check."""

import struct

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.dataset import FileMetaDataset
from scipy.spatial.transform import Rotation

from pcaunet.cohort.case import Case, ReadOptions
from pcaunet.cohort.dicom.find import find_studies
from pcaunet.geometry import Grid
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.loading import load_scan
from pcaunet.scan import CHANNELS

_TILTED = Grid((1, 1, 1), (1, 1, 1), direction=tuple(Rotation.from_euler("xz", [20, 5], True).as_matrix().ravel()))
T2W_GRID = _TILTED.centred((3, -8, 20), (24, 20, 8), (1.5, 2.0, 4.0))
DWI_GRID = _TILTED.centred((3, -8, 20), (12, 14, 8), (3.0, 3.0, 4.0))
T2W = np.random.default_rng(0).integers(1, 2000, T2W_GRID.shape_zyx)
ADC = np.random.default_rng(1).integers(600, 1800, DWI_GRID.shape_zyx)
S0 = np.random.default_rng(2).integers(20_000, 30_000, DWI_GRID.shape_zyx)
SPIN_ECHO = {"ScanningSequence": "SE", "EchoTime": 100, "RepetitionTime": 4000}
ECHO_PLANAR = {"ScanningSequence": "EP", "EchoTime": 63, "RepetitionTime": 2700}
_FUNCTIONAL_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    "MRDiffusionSequence": ["DiffusionBValue"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    "MRTimingAndRelatedParametersSequence": ["RepetitionTime"],
}


def signal(b_value):
    return S0 * np.exp(-1e-6 * b_value * ADC)


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def slices(number, description, array=T2W, grid=T2W_GRID, *, study="study", patient="patient-7", **attributes):
    """One data set for each slice. Without further attributes they make an axial T2W."""
    datasets = []
    for index, values in enumerate(array):
        dataset = item(
            SOPClassUID=uid.MRImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            StudyInstanceUID=uid.generate_uid(entropy_srcs=[patient, study]),
            SeriesInstanceUID=uid.generate_uid(entropy_srcs=[patient, study, str(number)]),
            FrameOfReferenceUID=uid.generate_uid(entropy_srcs=[patient, study, "frame"]),
            PatientID=patient,
            PatientName="Secret^Name",
            Modality="MR",
            SeriesNumber=number,
            SeriesDescription=description,
            SeriesTime=f"10{number % 60:02d}00",
            InstanceNumber=index + 1,
            ImageType=["ORIGINAL", "PRIMARY", "M"],
            ImagePositionPatient=grid.position_mm((index, 0, 0)).round(5).tolist(),
            ImageOrientationPatient=grid.axes.T[:2].ravel().round(7).tolist(),
            PixelSpacing=[grid.spacing_mm[1], grid.spacing_mm[0]],
            SliceThickness=grid.spacing_mm[2],
        )
        dataset.update(SPIN_ECHO | attributes)
        dataset.set_pixel_data(np.rint(values).astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
        datasets.append(dataset)
    return datasets


def _siemens(dataset, b_value):
    dataset.private_block(0x19, "SIEMENS MR HEADER", create=True).add_new(0x0C, "UN", f"{b_value:<4}".encode())


def _philips(dataset, b_value):
    dataset.update(SPIN_ECHO | {"EchoTime": 75, "ImageType": ["ORIGINAL", "PRIMARY", "M_SE", "M", "SE"]})
    block = dataset.private_block(0x2001, "Philips Imaging DD 001", create=True)
    block.add_new(0x03, "UN", struct.pack("<f", b_value))


def _ge(dataset, b_value):
    dataset.Manufacturer = "GE MEDICAL SYSTEMS"
    dataset.add_new(0x00431039, "IS", [b_value and 10**9 + b_value, 8, 0, 0])


B_VALUE_WRITERS = {
    "standard": lambda dataset, b_value: dataset.update({"DiffusionBValue": b_value}),
    "siemens": _siemens,
    "siemens sequence name": lambda dataset, b_value: dataset.update({"SequenceName": f"*ep_b{b_value}t"}),
    "philips": _philips,
    "ge": _ge,
}


def dwi(number, description="diffusion", b_values=(0, 400, 800), vendor="standard", grid=DWI_GRID, **attributes):
    datasets = []
    for b_value in b_values:
        for dataset in slices(number, description, signal(b_value), grid, **ECHO_PLANAR | attributes):
            B_VALUE_WRITERS[vendor](dataset, b_value)
            datasets.append(dataset)
    return [datasets[index] for index in np.random.default_rng(3).permutation(len(datasets))]


def adc_map(number, description="map", array=ADC, grid=DWI_GRID, **attributes):
    derived = {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}
    return slices(number, description, array, grid, **ECHO_PLANAR | derived | attributes)


def enhanced(datasets):
    """The same slices as one enhanced multi-frame file."""
    whole = item(**{element.keyword: element.value for element in datasets[0] if element.keyword})
    whole.SOPClassUID = uid.EnhancedMRImageStorage
    whole.EchoPlanarPulseSequence = "YES" if whole.pop("ScanningSequence").value == "EP" else "NO"
    whole.EchoPulseSequence = "SPIN"
    whole.SharedFunctionalGroupsSequence = [item(MREchoSequence=[item(EffectiveEchoTime=whole.pop("EchoTime").value)])]
    whole.PerFrameFunctionalGroupsSequence = [Dataset() for _ in datasets]
    for group, keywords in _FUNCTIONAL_GROUPS.items():
        if all([whole.pop(keyword, None) for keyword in keywords]):  # noqa: C419 (each must be popped)
            is_shared = group in ("PlaneOrientationSequence", "PixelMeasuresSequence")
            places = whole.SharedFunctionalGroupsSequence if is_shared else whole.PerFrameFunctionalGroupsSequence
            for groups, dataset in zip(places, datasets, strict=False):
                setattr(groups, group, [item(**{keyword: dataset.get(keyword) for keyword in keywords})])
    whole.set_pixel_data(np.stack([dataset.pixel_array for dataset in datasets]), "MONOCHROME2", 16)
    return [whole]


def save(folder, *series, syntax=None):
    """Each series into a folder of its own, under names that say nothing."""
    paths = []
    for datasets in series:
        place = folder / f"SE{datasets[0].SeriesNumber}"
        place.mkdir(parents=True, exist_ok=True)
        for dataset in datasets:
            if syntax or not hasattr(dataset, "file_meta"):
                dataset.file_meta = FileMetaDataset()
                dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
            paths.append(place / f"IM{dataset.SOPInstanceUID[-12:]}")
            dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def rewrite(path, **attributes):
    dataset = dcmread(path)
    dataset.update(attributes)
    dataset.save_as(path)


def only_case(folder, **options):
    options = ReadOptions(**options)
    [(case_id, study)] = find_studies(folder, options)
    return Case(case_id=case_id, patient=study.patient, dicom=study, options=options)


def load(folder, channels=CHANNELS, plan=None, **options):
    return load_scan(only_case(folder, **options), channels, plan or DiffusionPlan())


def reasons(study):
    return {series.series: series.reason for series in study.passed_over}

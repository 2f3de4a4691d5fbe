"""Structures as a DICOM RT Structure Set."""

from collections.abc import Iterator, Sequence

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from pcaunet.reporting.dicom_contours import trace
from pcaunet.reporting.dicom_objects import LESION, Origin, SourceSeries, Structure, item

_SERIES_NUMBER = 9902
_DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"
"""The SOP class by which planning systems expect the study to be referred to."""
_CONTOUR_DATA = Tag("ContourData")


def build(structures: Sequence[Structure], source: SourceSeries, origin: Origin) -> Dataset:
    first = source.headers[0]
    dataset = hd.SOPClass(
        study_instance_uid=first.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        # With explicit VR, a contour cannot exceed 64 kB.
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        **origin.series_arguments(_SERIES_NUMBER),
    )
    dataset.copy_patient_and_study_information(first)
    dataset.StructureSetDate, dataset.StructureSetTime = dataset.InstanceCreationDate, dataset.InstanceCreationTime
    dataset.StructureSetLabel = origin.label
    dataset.StructureSetName = origin.title
    dataset.StructureSetDescription = origin.notice
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.OperatorsName = None
    dataset.FrameOfReferenceUID = first.FrameOfReferenceUID
    dataset.PositionReferenceIndicator = first.PositionReferenceIndicator
    dataset.ReferencedFrameOfReferenceSequence = [_frame_of_reference(source)]
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    for number, structure in enumerate(structures, start=1):
        _add(dataset, number, structure, source, origin)
    return dataset


def _frame_of_reference(source: SourceSeries) -> Dataset:
    first = source.headers[0]
    images = [_image(header) for header in source.headers]
    study = item(
        ReferencedSOPClassUID=_DETACHED_STUDY_MANAGEMENT,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)],
    )
    return item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _add(dataset: Dataset, number: int, structure: Structure, source: SourceSeries, origin: Origin) -> None:
    dataset.StructureSetROISequence.append(
        item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=structure.name,
            ROIDescription=f"{structure.note} {origin.notice}".strip(),
            ROIVolume=f"{np.count_nonzero(structure.mask) * source.grid.voxel_ml:.4f}",
            ROIGenerationAlgorithm="AUTOMATIC",
            ROIGenerationDescription=origin.algorithm,
        )
    )
    region = item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour_rgb))
    if contours := list(_contours(structure, source)):
        region.ContourSequence = contours
    dataset.ROIContourSequence.append(region)
    dataset.RTROIObservationsSequence.append(
        item(
            ObservationNumber=number,
            ReferencedROINumber=number,
            SegmentedPropertyCategoryCodeSequence=[hd.sr.CodedConcept.from_code(structure.category)],
            RTROIIdentificationCodeSequence=[hd.sr.CodedConcept.from_code(structure.code)],
            RTROIInterpretedType="GTV" if structure.code == LESION else "ORGAN",
            ROIInterpreter=None,
        )
    )


def _contours(structure: Structure, source: SourceSeries) -> Iterator[Dataset]:
    for index in np.flatnonzero(structure.mask.any((1, 2))):
        for polygon in trace(structure.mask[index]):
            contour = item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(polygon))
            if image := source.slices[index]:
                contour.ContourImageSequence = [_image(*image)]
            position_mm = source.grid.position_mm(np.column_stack([np.full(len(polygon), index), polygon]))
            text = "\\".join(f"{value:.5f}" for value in position_mm.ravel().tolist()).encode()
            text += b" " * (len(text) % 2)
            # Ready-encoded: pydicom would make and check an object for each of the many numbers.
            contour[_CONTOUR_DATA] = RawDataElement(_CONTOUR_DATA, "DS", len(text), text, 0, True, True)
            contour.set_original_encoding(True, True, contour._character_set)
            yield contour


def _image(header: Dataset, frame: int | None = None) -> Dataset:
    image = item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
    if frame is not None and "PerFrameFunctionalGroupsSequence" in header:
        image.ReferencedFrameNumber = frame + 1
    return image

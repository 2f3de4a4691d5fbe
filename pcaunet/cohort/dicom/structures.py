"""What the header of a SEG or RTSTRUCT file says about it."""

from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from pcaunet.cohort.dicom.series import Protocol

MAKER = "pcaunet"
"""The manufacturer and the algorithm that our own exports name."""
MODALITIES = ("SEG", "RTSTRUCT")


@dataclass(frozen=True)
class StructureFile:
    path: Path
    protocol: Protocol
    references: frozenset[str]
    """The UIDs of the series and images that it was drawn on."""
    frames_of_reference: frozenset[str]
    is_ours: bool

    @classmethod
    def read(cls, dataset: Dataset, path: Path, protocol: Protocol) -> "StructureFile":
        frames = dataset.get("ReferencedFrameOfReferenceSequence") or ()
        series = list(dataset.get("ReferencedSeriesSequence") or ())
        for frame in frames:
            for study in frame.get("RTReferencedStudySequence") or ():
                series += study.get("RTReferencedSeriesSequence") or ()
        references = {item.get("SeriesInstanceUID") for item in series}
        for item in series:
            images = item.get("ReferencedInstanceSequence") or item.get("ContourImageSequence") or ()
            references.update(image.get("ReferencedSOPInstanceUID") for image in images)
        frame_uids = {item.get("FrameOfReferenceUID") for item in (dataset, *frames)}
        return cls(
            path, protocol, frozenset(filter(None, references)), frozenset(filter(None, frame_uids)), _is_ours(dataset)
        )


def _is_ours(dataset: Dataset) -> bool:
    """Whether it holds an automatic structure of ours that nobody has approved, whoever saved it last."""
    if dataset.get("ApprovalStatus") == "APPROVED":
        return False
    origins = [
        (item.get("ROIGenerationAlgorithm"), item.get("ROIGenerationDescription"))
        for item in dataset.get("StructureSetROISequence") or ()
    ]
    origins += [
        (item.get("SegmentAlgorithmType"), item.get("SegmentAlgorithmName"))
        for item in dataset.get("SegmentSequence") or ()
    ]
    is_maker = dataset.get("Manufacturer") == MAKER
    return any(kind == "AUTOMATIC" and (is_maker or MAKER in str(name)) for kind, name in origins)

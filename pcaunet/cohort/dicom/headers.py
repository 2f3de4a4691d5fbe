"""Reading the headers in a tree of files, without their pixels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydicom.uid import MRImageStorage

from pcaunet.cohort.case import ReadOptions
from pcaunet.cohort.dicom.choice import is_named
from pcaunet.cohort.dicom.frames import Frame
from pcaunet.cohort.dicom.series import NEITHER, Protocol, Series, assemble, classify
from pcaunet.cohort.dicom.structures import MODALITIES, StructureFile
from pcaunet.cohort.dicom.tags import DicomFile, reading, starts_as_dicom
from pcaunet.cohort.folders import is_our_output
from pcaunet.errors import CaseError

_DICOM_SUFFIXES = (".dcm", ".ima", ".dicom")


@dataclass(eq=False)
class Holding:
    """What one folder holds of one study."""

    folder: Path
    patient_id: str
    study_uid: str
    pieces: dict[Protocol, Series] = field(default_factory=dict)
    structures: list[StructureFile] = field(default_factory=list)
    instances: set[tuple[float | None, float | None]] = field(default_factory=set)
    """Series and instance numbers, which a copy of the study keeps even when it gets new UIDs."""


@dataclass
class Headers:
    options: ReadOptions
    keeps_all: bool = False
    """Otherwise the frames of series that cannot be chosen are dropped; DCE makes up most of an export."""
    holdings: dict[tuple[Path, str, str], Holding] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)

    def read(self, folder: Path) -> "Headers":
        for path in _files(folder) if folder.is_dir() else [folder]:
            try:
                if starts_as_dicom(path):
                    with reading(path):
                        self._add(path)
                elif path.suffix.lower() in _DICOM_SUFFIXES:
                    self.damaged.append(path)
            except (CaseError, OSError):
                self.damaged.append(path)
        return self

    def _add(self, path: Path) -> None:
        file = DicomFile(path)
        tags = file.tags
        if tags.has("DirectoryRecordSequence"):
            return
        is_cut_short = tags.text("SOPClassUID") == MRImageStorage and not tags.has("BitsAllocated")
        if is_cut_short or not tags.text("SeriesInstanceUID"):
            self.damaged.append(path)
            return
        key = (path.parent, tags.text("PatientID"), tags.text("StudyInstanceUID"))
        holding = self.holdings.setdefault(key, Holding(*key))
        if tags.text("Modality") in MODALITIES:
            holding.structures.append(StructureFile.read(file.dataset, path, Protocol.read(tags, None)))
            return
        for index, frame_tags in enumerate(file.frames()):
            frame = Frame.read(frame_tags, path, index)
            protocol = Protocol.read(frame_tags, frame)
            kind, reason = classify(protocol)
            piece = holding.pieces.setdefault(protocol, Series(protocol, kind, [], reason))
            if frame and (self.keeps_all or self._may_be_chosen(piece, frame)):
                piece.frames.append(frame)
                holding.instances.add((protocol.number, tags.number("InstanceNumber")))
            if kind in ("adc", "dwi") and len(piece.frames) == 1:
                sources = file.items("SourceImageSequence")
                piece.sources.update(item.get("ReferencedSOPInstanceUID") for item in sources)

    def _may_be_chosen(self, piece: Series, frame: Frame) -> bool:
        is_wanted = any(is_named(piece.protocol, choice) for choice in self.options.series.values())
        return piece.kind != "other" or is_wanted or (frame.b_value == 0 and piece.reason == NEITHER)


def series_of(holdings: list[Holding]) -> list[Series]:
    pieces: dict[tuple[str, int | None], list[Series]] = {}
    for holding in holdings:
        for protocol, piece in holding.pieces.items():
            pieces.setdefault((protocol.uid, protocol.number), []).append(piece)
    series = [series for some in pieces.values() for series in assemble(some)]
    return sorted(series, key=lambda one: one.protocol.number or 0)


def _files(folder: Path) -> Iterator[Path]:
    """Follows links, since cohorts are often put together from them, but not round in a circle."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here != folder and is_our_output(here, names):  # Or an exported SEG would become its study's label.
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and not _leads_back(here / name))
        paths = (here / name for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if path.is_file() or path.is_symlink())


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.parents))

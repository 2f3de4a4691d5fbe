"""One case of a cohort: where its files are and how to read them. Nothing here reads a voxel."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from pcaunet.cohort.dicom.study import DicomStudy
from pcaunet.documents import Document
from pcaunet.errors import CaseError
from pcaunet.scan import CHANNELS, Channel

AdcUnit = Literal["mm2/s", "1e-3", "1e-6"]
Structure = Literal["gland", "pz", "tz", "lesion", "ignore"]
SeriesRole = Literal["t2w", "adc", "hbv", "dwi"]

EITHER_ZONE = 3
"""In `Source.values` of zones: a voxel of the gland whose zone another label hides. It takes the nearest zone."""

IMAGE_SUFFIX = re.compile(r"\.(nii\.gz|nii|mha|mhd|nrrd|nhdr)$", re.IGNORECASE)
_DATA_FILE = re.compile(rb"^[ \t]*(?:ElementDataFile[ \t]*=|data ?file:)[ \t]*(.+?)[ \t\r]*$", re.MULTILINE)


def patient_hash(patient_id: str) -> str:
    return hashlib.sha256(patient_id.encode(errors="surrogateescape")).hexdigest()[:16]


def series_choice(text: str) -> int | str:
    """A series' number, or else a pattern for its description."""
    number = re.fullmatch(r"(\d+)([.,]0+)?", text)
    return int(number[1]) if number else text


def is_dicom(path: Path) -> bool:
    """A DICOM file, or a folder, which can only be a DICOM series."""
    if path.is_dir() or path.suffix.lower() in (".dcm", ".ima"):
        return True
    if IMAGE_SUFFIX.search(path.name):
        return False
    return start_of(path, 132)[128:] == b"DICM"


def data_files(path: Path) -> list[Path]:
    """Where a detached header keeps its voxels."""
    is_text = path.suffix.lower() in (".mhd", ".mha", ".nhdr", ".nrrd")
    names = _DATA_FILE.findall(start_of(path, 2**16))[:1] if is_text else []
    return [path.parent / os.fsdecode(name) for name in names if name.upper() != b"LOCAL"]


def start_of(path: Path, length: int) -> bytes:
    """Empty for a file that cannot be opened: its reader will say why."""
    try:
        with path.open("rb") as file:
            return file.read(length)
    except (OSError, ValueError):
        return b""


class ReadOptions(Document):
    labels_by: Literal["index", "position"] | None = None
    """How to place a mask that has the scan's size but another header. None: stop and ask."""
    adc_unit: AdcUnit | None = None
    """1e-3 and 1e-6 are of mm²/s. None: inferred from tissue values."""
    lesion_values: tuple[PositiveInt, ...] | None = None
    """None: all but 0."""
    structures: dict[str, Structure] = Field(default_factory=dict)
    """What each structure of a DICOM SEG or RTSTRUCT is, by its name."""
    series: dict[SeriesRole, int | str] = Field(default_factory=dict)
    """The DICOM series to take: its number, or a pattern for its description."""


class Source(Document):
    path: Path
    """An image file, a DICOM SEG or RTSTRUCT file, or the folder of one DICOM series."""
    component: NonNegativeInt | None = None
    """Which volume of a 4D file."""
    values: dict[int, int] | None = None
    """Of a mask: our value for each of the file's. Any other value but 0 is refused."""
    b_value: NonNegativeFloat | None = None
    """In s/mm², of a file that holds one diffusion volume."""
    problem: tuple[str, str] | None = None
    """The cause and the remedy of a fault that matters only if this file is read."""

    @property
    def bval_path(self) -> Path:
        """Where a 4D diffusion file has its b-values."""
        return self.path.with_name(IMAGE_SUFFIX.sub("", self.path.name) + ".bval")

    def files(self) -> tuple[Path, ...]:
        """Every file whose content matters. The path itself is listed even if it is missing."""
        if self.path.is_dir():
            return tuple(sorted(path for path in self.path.rglob("[!.]*") if path.is_file()))
        return (self.path, *filter(Path.is_file, [self.bval_path, *data_files(self.path)]))


class Case(Document):
    case_id: str
    patient: str
    """A hash of the patient's id; of the case's where there is none."""
    images: dict[Channel, Source] = Field(default_factory=dict)
    dwi: tuple[Source, ...] = ()
    """One 4D file with a .bval beside it, or one file for each b-value."""
    dicom: DicomStudy | None = None
    labels: dict[str, Source] = Field(default_factory=dict)
    """By "gland", "zones", "lesion" or "lesion:NAME"."""
    cspca: bool | None = None
    psa: NonNegativeFloat | None = None
    simulated: bool = False
    options: ReadOptions = ReadOptions()
    problem: str | None = None
    """A fault found while listing the cohort, with its remedy. This case alone fails, when it is read."""

    def check(self) -> None:
        """Raises the fault that was found while listing."""
        if self.problem:
            cause, _, remedy = self.problem.partition(". ")
            raise CaseError(cause.removesuffix("."), remedy)

    def stored_message(self, error: CaseError) -> str:
        """What is stored travels with the results, so it holds no folder's or DICOM file's name."""
        file = None if self.dicom else error.file
        name = Path(file.name) if file and (IMAGE_SUFFIX.search(file.name) or file.suffix == ".bval") else None
        return str(CaseError(error.cause, error.remedy, name))

    def image_files(self) -> tuple[Path, ...]:
        return _files((*self.images.values(), *self.dwi), self.dicom.files() if self.dicom else ())

    def label_files(self) -> tuple[Path, ...]:
        return _files(self.labels.values(), self.dicom.label_files() if self.dicom else ())

    def available_channels(self) -> tuple[Channel, ...]:
        """Those that it has, or can make from its diffusion series."""
        found = {*self.images, *(("adc", "hbv") if self.dwi else ())}
        found.update(self.dicom.available_channels() if self.dicom else ())
        return tuple(channel for channel in CHANNELS if channel in found)


class CaseList(Document):
    """The cases of a run, as planning found them."""

    format_version: Literal[1] = 1
    cases: tuple[Case, ...]


def _files(sources: Iterable[Source], others: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys([*(path for source in sources for path in source.files()), *others]))

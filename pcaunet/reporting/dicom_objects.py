"""What the SEG and the RTSTRUCT share: the structures, the series that they refer to, and their notices."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from highdicom.uid import UID
from pydicom import Dataset
from pydicom.sr.coding import Code

from pcaunet.cohort.dicom.frames import Frame, lay_out
from pcaunet.cohort.dicom.structures import MAKER
from pcaunet.cohort.dicom.study import Stack
from pcaunet.cohort.dicom.tags import DicomFile, reading
from pcaunet.geometry import Array, Grid

PROSTATE = Code("41216001", "SCT", "Prostate")
PERIPHERAL_ZONE = Code("279706003", "SCT", "Peripheral zone of the prostate")
TRANSITION_ZONE = Code("399384005", "SCT", "Transition zone of the prostate")
LESION = Code("52988006", "SCT", "Lesion")
_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_ABNORMALITY = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_MAY_BE_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate",
    "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator",
)  # fmt: skip
"""Required even when empty; anonymisers remove them."""


@dataclass(frozen=True)
class Structure:
    name: str
    code: Code
    colour_rgb: tuple[int, int, int]
    mask: Array
    """Boolean, on the source's grid."""
    note: str = ""

    @property
    def category(self) -> Code:
        return _ABNORMALITY if self.code == LESION else _ANATOMY


@dataclass(frozen=True)
class SourceSeries:
    grid: Grid
    slices: list[tuple[Dataset, int] | None]
    """Each slice's file header and its frame in that file. None for a slice that was missing."""

    @classmethod
    def read(cls, stack: Stack) -> "SourceSeries":
        headers, frames = {}, []
        for path in stack.files():
            with reading(path):
                source = DicomFile(path)
                headers[path], frame_tags = source.dataset, source.frames()
                frames += [Frame.read(frame_tags[index], path, index) for file, index in stack.frames if file == path]
            for keyword in _MAY_BE_EMPTY:
                headers[path].setdefault(keyword, None)
        layout = lay_out([frame for frame in frames if frame], stack.name)
        return cls(layout.grid, [(headers[at[0].file], at[0].index) if at else None for at in layout.slices])

    @property
    def headers(self) -> list[Dataset]:
        return list({id(header): header for header, _ in filter(None, self.slices)}.values())


@dataclass(frozen=True)
class Origin:
    """Who made the structures, and how far to trust them."""

    model_identity: str
    simulated: bool

    @property
    def label(self) -> str:
        """At most 16 characters."""
        return "SIMULATED_MODEL" if self.simulated else "RESEARCH_ONLY"

    @property
    def title(self) -> str:
        """At most 64 characters."""
        return f"{MAKER} automatic, unapproved, research only{', SIMULATED model' * self.simulated}"

    @property
    def notice(self) -> str:
        training = " The model was trained on simulated scans, not on patients." * self.simulated
        return f"Automatic and unapproved. For research only, not for diagnosis or treatment.{training}"

    @property
    def algorithm(self) -> str:
        return f"{MAKER} model {self.model_identity}".replace("\\", "/")[:64]

    def series_arguments(self, series_number: int) -> dict[str, Any]:
        """For highdicom's constructors."""
        return {
            "series_instance_uid": UID(),
            "series_number": series_number,
            "sop_instance_uid": UID(),
            "instance_number": 1,
            "series_description": self.title,
            "manufacturer": MAKER,
            "manufacturer_model_name": MAKER,
            "software_versions": version("pcaunet"),
            "device_serial_number": "none",
            "specific_character_set": "ISO_IR 192",
        }


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset

"""What was chosen from one DICOM study. It holds paths and hashes, and no patient identity."""

from pathlib import Path
from typing import Any

from pcaunet.documents import Document
from pcaunet.scan import CHANNELS, Channel

LOWEST_HIGH_B = 750.0
"""In s/mm². An image below it does not suppress healthy tissue enough to serve as the high-b channel."""


class Stack(Document):
    """The slices of one series that make one volume."""

    series: int | None
    description: str
    frames: tuple[tuple[Path, int], ...]
    """Each slice's file and its index in that file. Repeats of a position are averaged."""
    b_value: float | None = None
    calculated: bool = False
    """Whether the scanner computed this image from lower b-values."""

    @property
    def name(self) -> str:
        return series_name(self.series, self.description)

    def files(self) -> list[Path]:
        return list(dict.fromkeys(file for file, _ in self.frames))

    def record(self) -> dict[str, Any]:
        """For case.json."""
        return self.model_dump(exclude={"frames"}, exclude_defaults=True)


class PassedOver(Document):
    series: int | None
    description: str
    reason: str

    def __str__(self) -> str:
        return f"{series_name(self.series, self.description)}: {self.reason}"


class DicomStudy(Document):
    patient: str
    """A hash of the patient's id."""
    t2w: Stack | None = None
    adc: Stack | None = None
    dwi: tuple[Stack, ...] = ()
    """One acquisition's trace images, by rising b-value."""
    high_b: tuple[Stack, ...] = ()
    """Further images that may serve as the high-b channel: calculated ones, or ones acquired on their own."""
    structures: tuple[Path, ...] = ()
    """The SEG and RTSTRUCT files that serve as labels."""
    passed_over: tuple[PassedOver, ...] = ()
    warnings: tuple[str, ...] = ()
    problem: tuple[str, str] | None = None
    """The cause and the remedy, where the study cannot be used."""

    def files(self) -> list[Path]:
        """Of the chosen images."""
        stacks = (self.t2w, self.adc, *self.dwi, *self.high_b)
        return list(dict.fromkeys(file for stack in stacks if stack for file in stack.files()))

    def chosen_series(self) -> dict[str, list[int | None]]:
        """Their numbers by role, whether or not a model needs them."""
        roles = {"t2w": (self.t2w,), "dwi": self.dwi, "adc": (self.adc,), "hbv": self.high_b}
        return {role: list(dict.fromkeys(one.series for one in some if one)) for role, some in roles.items()}

    def label_files(self) -> list[Path]:
        return list(self.structures)

    def available_channels(self) -> tuple[Channel, ...]:
        """Those that can be read or made."""
        can_fit = len(self.dwi) > 1
        has_high_b = self.high_b or any((stack.b_value or 0) >= LOWEST_HIGH_B for stack in self.dwi)
        found = (self.t2w, self.adc or can_fit, has_high_b or can_fit or (self.adc and self.dwi))
        return tuple(channel for channel, present in zip(CHANNELS, found, strict=True) if present)


def series_name(number: int | None, description: str) -> str:
    return " ".join(filter(None, ["series", "" if number is None else str(number), description and f"'{description}'"]))

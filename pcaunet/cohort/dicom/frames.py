"""Single slices, and the volume that they stack into."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcaunet.cohort.dicom.tags import Tags
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid

_SAME_POSITION_MM = 0.05
_POSITION_TOLERANCE = 0.1
"""Of the slice spacing; scanners round positions."""
_MOST_MISSING_SHARE = 0.15
_PRIVATE_B_VALUES = (
    ("SIEMENS", b"SIEMENS MR HEADER", 0x0019100C, "IS"),
    ("PHILIPS", b"PHILIPS IMAGING DD 001", 0x20011003, "FL"),
    ("GE", b"GEMS_PARM_01", 0x00431039, "IS"),
    ("UIH", b"IMAGE PRIVATE HEADER", 0x00651009, "FD"),
)
_B_IN_TEXT = (("SequenceName", re.compile(r"_b(\d+)(?![\d_])")), ("ImageComments", re.compile(r"\bb ?= ?(\d+)")))
"""Siemens and Canon."""


@dataclass(frozen=True, slots=True)
class Plane:
    """All of a slice's geometry but its position."""

    size_xy: tuple[int, int]
    spacing_mm: tuple[float, float]
    orientation: tuple[float, ...]

    @property
    def axes(self) -> Array:
        """As columns, made orthonormal: headers round them."""
        x, y = np.reshape(self.orientation, (2, 3))
        left, _, right = np.linalg.svd(np.column_stack([x, y, np.cross(x, y)]))
        return left @ right

    @property
    def is_axial(self) -> bool:
        return int(np.abs(self.axes[:, 2]).argmax()) == 2

    def matches(self, other: "Plane") -> bool:
        pairs = zip(self.spacing_mm + self.orientation, other.spacing_mm + other.orientation, strict=True)
        return self.size_xy == other.size_xy and all(abs(ours - theirs) < 1e-3 for ours, theirs in pairs)

    def grid(self, origin_mm: Sequence[float] | Array, slices: int, step_mm: float) -> Grid:
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = self.axes * (*self.spacing_mm, step_mm), origin_mm
        return Grid.from_affine((*self.size_xy, slices), affine)


@dataclass(frozen=True, slots=True)
class Frame:
    file: Path
    index: int
    instance_uid: str
    plane: Plane
    position_mm: tuple[float, ...]
    b_value: float | None
    acquired: str

    @classmethod
    def read(cls, tags: Tags, file: Path, index: int) -> "Frame | None":
        """None for an image that has no place in the patient."""
        columns, rows, spacing_mm = tags.number("Columns"), tags.number("Rows"), tags.numbers("PixelSpacing")
        position_mm, orientation = tags.numbers("ImagePositionPatient"), tags.numbers("ImageOrientationPatient")
        if not columns or not rows or (len(spacing_mm), len(position_mm), len(orientation)) != (2, 3, 6):
            return None
        x, y = orientation[:3], orientation[3:]
        lengths = (math.hypot(*x), math.hypot(*y), math.dist(x, y) / math.sqrt(2))
        is_orthonormal = all(abs(length - 1) < 0.01 for length in lengths)
        if not is_orthonormal or min(spacing_mm) <= 0 or not math.isfinite(sum(position_mm + spacing_mm)):
            return None
        plane = Plane((int(columns), int(rows)), (spacing_mm[1], spacing_mm[0]), orientation)
        acquired = tags.text("AcquisitionTime") or tags.text("AcquisitionDateTime")
        return cls(file, index, tags.text("SOPInstanceUID"), plane, position_mm, b_value(tags), acquired)


def b_value(tags: Tags) -> float | None:
    found = [tags.number("DiffusionBValue"), *(tags.private_number(*place) for place in _PRIVATE_B_VALUES)]
    # GE adds 1e9 to some. A 0 in one place may stand beside the true value in another.
    values = [round(value % 1e9, 1) for value in found if value is not None and 0 <= value % 1e9 < 1e5]
    if not values:
        values = [float(match[1]) for keyword, pattern in _B_IN_TEXT if (match := pattern.search(tags.text(keyword)))]
    return next(filter(None, values), 0.0) if values else None


@dataclass(frozen=True)
class Layout:
    grid: Grid
    slices: list[list[Frame]]
    """The frames at each of the grid's slices, from the lowest along the normal. A missing slice has none."""

    @property
    def missing(self) -> list[int]:
        return [index for index, frames in enumerate(self.slices) if not frames]

    @property
    def repeats(self) -> int:
        return max(map(len, self.slices))

    def describe_missing(self) -> str:
        numbers = ", ".join(str(index + 1) for index in self.missing[:8]) + ", ..." * (len(self.missing) > 8)
        several = len(self.missing) > 1
        return f"slice{'s' * several} {numbers} of {len(self.slices)} {'are' if several else 'is'} missing"


def lay_out(frames: Sequence[Frame], name: str) -> Layout:
    """Places slices by position, never by their order or count. Lone gaps are left for the reader to fill."""
    plane = frames[0].plane

    def refusal(cause: str) -> CaseError:
        remedy = "Export the whole series again, or name another with --series."
        return CaseError(f"{name}: {cause}", remedy, frames[0].file.parent)

    if not all(plane.matches(frame.plane) for frame in frames):
        raise refusal("its slices differ in size or plane")
    local_mm = np.array([frame.position_mm for frame in frames]) @ plane.axes
    heights_mm = local_mm[:, 2] - local_mm[:, 2].min()
    gaps_mm = np.diff(np.sort(heights_mm))
    gaps_mm = np.sort(gaps_mm[gaps_mm > _SAME_POSITION_MM])
    if gaps_mm.size == 0:
        raise refusal("it has only one slice")
    steps = int(np.maximum(np.rint(gaps_mm / gaps_mm[(gaps_mm.size - 1) // 2]), 1).sum())
    step_mm = heights_mm.max() / steps
    places = np.rint(heights_mm / step_mm).astype(int)
    if np.abs(heights_mm / step_mm - places).max() > _POSITION_TOLERANCE or steps > 10 * len(frames):
        raise refusal(f"its slices are unevenly spaced, from {gaps_mm[0]:.2f} to {gaps_mm[-1]:.2f} mm apart")
    if (drift_mm := np.ptp(local_mm[:, :2], axis=0).max()) > min(plane.spacing_mm) / 2:
        raise refusal(f"its slices are sheared by {drift_mm:.1f} mm within their plane")
    slices: list[list[Frame]] = [[] for _ in range(steps + 1)]
    for place, frame in zip(places, frames, strict=True):
        slices[place].append(frame)
    layout = Layout(plane.grid(slices[0][0].position_mm, len(slices), step_mm), slices)
    if len(layout.missing) > max(1, _MOST_MISSING_SHARE * len(slices)) or 1 in np.diff(layout.missing):
        raise refusal(f"{layout.describe_missing()}, too many to interpolate")
    return layout

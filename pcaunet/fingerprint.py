"""What a cohort looks like. planning/fingerprint.py measures it."""

from typing import Literal

from pydantic import Field

from pcaunet.documents import Document
from pcaunet.geometry import Size, Vector
from pcaunet.scan import Channel


class Intensities(Document):
    """Of one channel, in the box around the gland, or in the middle of the scan where the gland is unknown."""

    mean: float
    std: float
    p01: float
    median: float
    p99: float


class CaseFingerprint(Document):
    """Vectors follow the T2W's own axes, turned to lie nearest to left, posterior and superior."""

    case_id: str
    patient: str
    """A hash of the patient's id."""
    scan_hash: str
    """Of the T2W's voxels, whatever their file format and axis order."""
    size_xyz: Size
    obliquity_degrees: float
    spacing_mm: dict[Channel, Vector]
    intensities: dict[Channel, Intensities]
    high_b: float | None = None
    hbv_weighting: float | None = None
    """Follows the high-b image's b-value, less an offset, where no header states it."""
    volumes_ml: dict[str, float]
    """For each class that is labelled in this case."""
    positive: bool | None = None
    lesion_values: tuple[int, ...] = ()
    gland_extent_mm: Vector | None = None
    gland_offset_mm: Vector | None = None
    """Of the gland's centre from the image's."""
    lesion_reach_mm: float | None = None
    """How far lesions reach beyond the box around the gland."""
    simulated: bool = False
    warnings: tuple[str, ...] = ()


class Spread(Document):
    low: float
    p05: float
    median: float
    p95: float
    high: float


class CohortSummary(Document):
    """The part of a fingerprint that names no case. A model keeps it, to tell when a new scan is unlike its own."""

    cases: int
    patients: int
    simulated: bool
    labelled: dict[str, int]
    """The number of cases in which each class is labelled."""
    positives: int
    background_per_voxel: dict[str, float]
    """Class imbalance: the scans' other voxels for each voxel of a class."""
    spreads: dict[str, Spread]
    """By measure, as `measures` names them."""


class Fingerprint(Document):
    format_version: Literal[1] = 1
    summary: CohortSummary
    outliers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For each odd case, why."""
    left_out: dict[str, list[str]] = Field(default_factory=dict)
    """The cases that --skip-bad-cases dropped, with their problems."""
    cases: tuple[CaseFingerprint, ...]


def measures(case: CaseFingerprint) -> dict[str, float]:
    """The numbers by which cases are compared with each other, and new scans with a model's training cohort."""
    found = {"obliquity_degrees": case.obliquity_degrees}
    for channel, (x, y, z) in case.spacing_mm.items():
        found |= {f"{channel}_in_plane_mm": (x + y) / 2, f"{channel}_slice_mm": z}
    for axis, name in enumerate("xyz"):
        found[f"field_of_view_{name}_mm"] = case.size_xyz[axis] * case.spacing_mm["t2w"][axis]
        if case.gland_extent_mm and case.gland_offset_mm:
            found[f"gland_extent_{name}_mm"] = case.gland_extent_mm[axis]
            found[f"gland_offset_{name}_mm"] = case.gland_offset_mm[axis]
    found |= {f"{channel}_median": values.median for channel, values in case.intensities.items()}
    found |= {f"{name}_ml": volume for name, volume in case.volumes_ml.items() if volume > 0}
    optional = {"high_b": case.high_b, "hbv_weighting": case.hbv_weighting, "lesion_reach_mm": case.lesion_reach_mm}
    return found | {name: value for name, value in optional.items() if value is not None}

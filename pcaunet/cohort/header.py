"""What an image file says about itself, checked before a voxel is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid

MOST_VOXELS = 2**29
SPACING_RANGE_MM = (0.01, 50.0)
_FARTHEST_ORIGIN_MM = 1e5
_ROUNDING_COSINE = 5e-3
"""Between axes whose header was rounded. Anything more is real shear."""

COPY_AGAIN = "Copy or export the file again."


@dataclass(frozen=True, kw_only=True)
class Header:
    grid: Grid
    volumes: int
    read_voxels: Callable[[], Array]
    """Gives volume, z, y, x, in the stored type unless the file asks for scaling."""
    doubt: str | None = None
    """Why the grid's place in the patient cannot be trusted."""
    warnings: tuple[str, ...] = ()


def check_size(size: Sequence[int], path: Path) -> None:
    shown = "×".join(map(str, size))
    if min(size) < 1:
        raise CaseError(f"the header is damaged: it gives a size of {shown} voxels", COPY_AGAIN, path)
    if math.prod(size) > MOST_VOXELS:
        raise CaseError(
            f"the header claims {shown} voxels, above the limit of {MOST_VOXELS:,}",
            "If the header is damaged, export the file again; if it is right, crop the image.",
            path,
        )


def checked_grid(size_xyz: Sequence[int], affine: Array, path: Path) -> Grid:
    """With axes made exactly orthonormal, as ITK demands of what we write."""
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    low, high = SPACING_RANGE_MM
    if not np.all((spacing_mm >= low) & (spacing_mm <= high)):
        shown = "×".join(f"{length:.3g}" for length in spacing_mm)
        raise CaseError(
            f"the header gives a voxel size of {shown} mm, outside {low:g}–{high:g} mm",
            "Correct its spacing or its unit of length.",
            path,
        )
    if not np.all(np.abs(affine[:3, 3]) < _FARTHEST_ORIGIN_MM):
        raise CaseError("the header is damaged: its origin is no place in a scanner", COPY_AGAIN, path)
    axes = affine[:3, :3] / spacing_mm
    cosine = min(np.abs(axes.T @ axes - np.eye(3)).max(), 1.0)
    if cosine > _ROUNDING_COSINE:
        raise CaseError(
            f"the voxel axes are sheared by {math.degrees(math.asin(cosine)):.1f}°",
            "Resample the image to a rectangular grid, or give the DICOM series.",
            path,
        )
    left, _, right = np.linalg.svd(axes)
    squared = affine.copy()
    squared[:3, :3] = left @ right * spacing_mm
    return Grid.from_affine(size_xyz, squared)


def truncated(path: Path) -> CaseError:
    return CaseError("the file is truncated: it ends before its last voxel", COPY_AGAIN, path)

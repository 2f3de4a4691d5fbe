"""One mask: its stored values made whole, and its voxels put on the scan's grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcaunet.cohort.case import Source
from pcaunet.cohort.header import Header
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid, Volume

_MOST_VALUES = 64
_ROUNDING = 0.02
"""How far a scaled integer may lie from a whole number, absolutely and again as a share of it."""
_NOTABLE_LOSS, _FATAL_LOSS = 0.01, 0.5
_SAMPLE_VOXELS = 10_000


def whole_numbers(stored: Array, key: str, source: Source) -> tuple[Array, tuple[int, ...], list[str]]:
    """The mask as uint8, the values other than 0 that it holds, and warnings."""
    labelled = np.flatnonzero(stored != 0)
    found, index = np.unique(stored.flat[labelled], return_inverse=True)
    warnings = ["NaN was read as background"] if np.isnan(found).any() else []
    found = np.nan_to_num(found.astype(float))
    rounded = np.rint(found)
    if (fractional := np.abs(found - rounded) > np.minimum(_ROUNDING * (1 + np.abs(rounded)), 0.2)).any():
        cause = f"the {key} mask holds fractions, such as {found[fractional][0]:.3g}"
        raise CaseError(cause, "Threshold it, or resample it again with nearest neighbour.", source.path)
    values = sorted({int(value) for value in rounded} - {0})
    if len(values) > _MOST_VALUES:
        cause = f"the {key} mask holds {len(values)} different values, like a scan"
        raise CaseError(cause, "Give the mask, not the image.", source.path)
    ours = _our_values(values, key, source)
    array = np.zeros(stored.shape, np.uint8)
    array.flat[labelled] = np.array([ours.get(int(value), 0) for value in rounded], np.uint8)[index]
    return array, tuple(sorted({ours[value] for value in values} - {0})), warnings


def _our_values(values: list[int], key: str, source: Source) -> dict[int, int]:
    if source.values is not None:
        if unknown := [value for value in values if value not in source.values]:
            cause = f"the {key} mask holds the value {unknown[0]}, which its data set does not name"
            raise CaseError(cause, "Correct the mask, or the labels in dataset.json.", source.path)
        return source.values
    if len(values) == 1 and values[0] >= 255 and key != "zones":
        return {values[0]: 1}
    if odd := [value for value in values if not 0 < value < 256]:
        raise CaseError(f"the {key} mask holds the value {odd[0]:.6g}", "Use values from 0 to 255.", source.path)
    return {value: value for value in values}


@dataclass(frozen=True)
class Placement:
    grid: Grid
    name: str
    """Of the image whose grid it is."""
    labels_by: str | None

    def place(self, array: Array, header: Header, key: str, path: Path) -> tuple[Volume, list[str]]:
        """The mask on the grid, and warnings."""
        mask, grid = Volume(array, header.grid), self.grid
        same_size = mask.grid.size_xyz == grid.size_xyz
        by_index = f"If it was drawn on this {self.name}'s voxels, pass --labels-by-index."
        if same_size and self.labels_by == "index":
            return Volume(array, grid), []
        if header.doubt:
            remedy = by_index if same_size else "Correct its header."
            raise CaseError(f"the {key} mask cannot be placed: {header.doubt}", remedy, path)
        turned = mask.turned_towards(grid.axes)
        if _same_voxels(turned.grid, grid):
            return Volume(np.ascontiguousarray(turned.array), grid), []
        if same_size and self.labels_by is None:
            cause = f"the {key} mask has the {self.name}'s size but {_difference(mask.grid, grid)}"
            raise CaseError(cause, f"{by_index} If its header is right, pass --labels-by-position.", path)
        lost = _share_outside(mask, grid)
        if lost > _FATAL_LOSS:
            cause = f"{lost:.0%} of the {key} mask lies outside the {self.name}"
            raise CaseError(cause, "Check that it belongs to this case, and that its header is right.", path)
        resampled = mask.resampled(grid, "nearest")
        if array.any() and not resampled.array.any():
            cause = f"the {key} mask is too thin to cover any voxel of the {self.name}"
            raise CaseError(cause, "Draw it on that image.", path)
        return resampled, [f"{lost:.0%} of it lies outside the {self.name}"] if lost > _NOTABLE_LOSS else []


def _same_voxels(first: Grid, second: Grid) -> bool:
    """Whether placing by index and by position come to the same."""
    if first.size_xyz != second.size_xyz:
        return False
    return bool(np.abs(second.index_zyx(first.corners_mm) - second.index_zyx(second.corners_mm)).max() < 0.5)


def _difference(mask: Grid, scan: Grid) -> str:
    degrees = np.degrees(np.arccos(np.clip((mask.axes * scan.axes).sum(0).min(), -1, 1)))
    if degrees > 60:
        return "its axes point other ways"
    if degrees > 0.05:
        return f"is tilted {degrees:.1f}° against it"
    if not np.allclose(mask.spacing_mm, scan.spacing_mm, rtol=1e-3):
        ours, theirs = ("×".join(f"{length:.4g}" for length in grid.spacing_mm) for grid in (mask, scan))
        return f"voxels of {ours} mm against its {theirs} mm"
    return f"lies {np.linalg.norm(np.subtract(mask.centre_mm, scan.centre_mm)):.1f} mm away from it"


def _share_outside(mask: Volume, grid: Grid) -> float:
    where = np.flatnonzero(mask.array != 0)
    if not where.size:
        return 0.0
    sample_zyx = np.transpose(np.unravel_index(where[:: 1 + where.size // _SAMPLE_VOXELS], mask.array.shape))
    index_zyx = np.rint(grid.index_zyx(mask.grid.position_mm(sample_zyx)))
    return float(((index_zyx < 0) | (index_zyx >= grid.shape_zyx)).any(1).mean())

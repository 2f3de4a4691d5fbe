"""Polygons that follow a mask's voxel edges. Contours through voxel centres lose 11% of a 0.3 mL lesion."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from pcaunet.geometry import Array

_REACH = 0.5 - 0.003
"""From a voxel's centre to the contour. Just inside the edge, no reader has to break a tie between two voxels."""
_STEPS = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""To the neighbour across each side of a voxel, clockwise from the top."""

Wall = tuple[int, int, int]
"""A voxel's row and column, and one of its sides."""


def trace(mask_yx: Array) -> list[Array]:
    """One polygon of y, x indices for each 4-connected piece.

    A hole joins its piece's outline through a keyhole, which every reader fills alike; nested contours they do not.
    """
    rows, columns = np.flatnonzero(mask_yx.any(1)), np.flatnonzero(mask_yx.any(0))
    if not rows.size:
        return []
    padded = np.pad(mask_yx[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool), 1)
    walls = set(_keyholes(padded))
    for side, step in enumerate(_STEPS):
        open_side = padded & ~np.roll(padded, np.negative(step), (0, 1))
        walls.update((row, column, side) for row, column in np.argwhere(open_side).tolist())
    polygons, visited = [], set[Wall]()
    for wall in sorted(walls):
        corners = []
        while wall not in visited:
            visited.add(wall)
            wall, corner = _follow(wall, walls)
            corners += [corner] if corner else []
        if corners:
            polygons.append(np.add(corners, (rows[0] - 1, columns[0] - 1)))
    return polygons


def _keyholes(padded: Array) -> Iterator[Wall]:
    """Both walls of a slit from each hole's top left corner, straight up to the next background."""
    background, _ = ndimage.label(~padded, np.ones((3, 3)))
    for number, (rows, _) in enumerate(ndimage.find_objects(background)[1:], start=2):
        row, column = rows.start - 1, int(np.argmax(background[rows.start] == number))
        while padded[row, column - 1] and padded[row, column]:
            yield from ((row, column - 1, 1), (row, column, 3))
            row -= 1


def _follow(wall: Wall, walls: set[Wall]) -> tuple[Wall, tuple[float, float] | None]:
    """The next wall clockwise, and the corner between them if they meet at one."""
    row, column, side = wall
    (out_y, out_x), (on_y, on_x) = _STEPS[side], _STEPS[(side + 1) % 4]
    if (convex := (row, column, (side + 1) % 4)) in walls:
        return convex, (row + _REACH * (out_y + on_y), column + _REACH * (out_x + on_x))
    row, column = row + on_y, column + on_x
    if (straight := (row, column, side)) in walls:
        return straight, None
    concave = (row + out_y, column + out_x, (side - 1) % 4)
    return concave, (row + _REACH * (out_y - on_y), column + _REACH * (out_x - on_x))

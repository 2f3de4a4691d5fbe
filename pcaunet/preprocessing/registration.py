"""Rigid registration of the diffusion images to the T2W near the gland, applied only when it clearly helps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pcaunet.geometry import Array, Grid, Vector, Volume, as_vector
from pcaunet.preprocessing.channel_checks import share_inside
from pcaunet.preprocessing.similarity import REACH_MM, GlandView, Match
from pcaunet.scan import Channel, Scan

LARGE_SHIFT_MM = 5.0
_SMALLEST_SHIFT_MM = 1.0
"""Half a diffusion voxel. Distortion alone moves an aligned pair's optimum almost this far."""
_SMALLEST_TURN_DEGREES, _LARGEST_TURN_DEGREES = 4.0, 15.0
"""The shear of echo-planar distortion passes for a turn of about 3°."""
_LOWEST_SCORE = 0.18
_LEAST_GAIN_PER_MM = 0.01
_LEAST_GAIN_OF_TURN = 0.04
_NEWTON_STEPS = 4
_LEAST_COVER = 0.85


def align_diffusion(scan: Scan, around: Grid) -> Scan:
    """`around` is the gland's bounding box. The diffusion images keep their voxels and get moved grids."""
    diffusion: dict[Channel, Volume] = {channel: image for channel, image in scan.images.items() if channel != "t2w"}
    if not diffusion:
        return scan
    motion, warnings = _motion(GlandView(scan.t2w, around), list(diffusion.values()))
    shift_mm = np.zeros(3)
    if motion is not None:
        diffusion = dict(zip(diffusion, _moved(list(diffusion.values()), motion), strict=True))
        shift_mm = motion[:3, :3] @ around.centre_mm + motion[:3, 3] - around.centre_mm
    if (distance_mm := np.linalg.norm(shift_mm)) > LARGE_SHIFT_MM:
        warnings.append(f"the diffusion images lay {distance_mm:.1f} mm from the T2W at the gland, and were moved")
    if (cover := min(share_inside(around, image.grid) for image in diffusion.values())) < _LEAST_COVER:
        warnings.append(f"the diffusion images cover only {cover:.0%} of the box around the gland")
    return replace(
        scan,
        images={**scan.images, **diffusion},
        diffusion_shift_mm=as_vector(shift_mm),
        warnings=(*scan.warnings, *warnings),
    )


def _motion(view: GlandView, images: Sequence[Volume]) -> tuple[Array | None, list[str]]:
    """The 4×4 motion to apply, if any, and warnings."""
    match = view.match(images)
    if match.score < _LOWEST_SCORE or np.abs(match.shift_mm @ view.grid.axes).max() > REACH_MM - 1:
        return None, ["the diffusion images do not match the T2W near the gland, so they were not registered"]
    if (turned := _turned(view, images, match)) is not None:
        return turned, []
    distance_mm = np.linalg.norm(match.shift_mm)
    helps = match.score - match.score_unmoved >= _LEAST_GAIN_PER_MM * distance_mm * match.score
    return _rigid(match.shift_mm) if helps and distance_mm >= _SMALLEST_SHIFT_MM else None, []


def _turned(view: GlandView, images: Sequence[Volume], match: Match) -> Array | None:
    """The motion with a rotation, where that fits clearly better than the shift alone."""
    motion = _rigid(match.shift_mm)
    for step in range(1, _NEWTON_STEPS + 1):
        turn, shift_mm = view.correction(_moved(images, motion), match.score)
        motion = _rigid(shift_mm, turn, view.grid.centre_mm) @ motion
        degrees = np.degrees(np.arccos(np.clip((np.trace(motion[:3, :3]) - 1) / 2, -1, 1)))
        if not _SMALLEST_TURN_DEGREES * np.sqrt(step / _NEWTON_STEPS) <= degrees <= _LARGEST_TURN_DEGREES:
            return None
    final = view.match(_moved(images, motion))
    return _rigid(final.shift_mm) @ motion if final.score >= (1 + _LEAST_GAIN_OF_TURN) * match.score else None


def _rigid(shift_mm: Array, turn: Array | Vector = (0, 0, 0), centre_mm: Vector = (0, 0, 0)) -> Array:
    """`turn` is a small rotation vector. Cayley's formula keeps the matrix orthonormal."""
    half_skew = np.cross(np.eye(3), np.asarray(turn)) / 2
    motion = np.eye(4)
    motion[:3, :3] = np.linalg.solve(np.eye(3) - half_skew, np.eye(3) + half_skew)
    motion[:3, 3] = shift_mm + centre_mm - motion[:3, :3] @ centre_mm
    return motion


def _moved(images: Sequence[Volume], motion: Array) -> list[Volume]:
    return [Volume(image.array, image.grid.moved(motion)) for image in images]

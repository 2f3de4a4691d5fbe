"""Random changes of a patch's shape, and the resampling that applies them on any device."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn import functional

from pcaunet.geometry import Array, Grid
from pcaunet.plan import StagePlan
from pcaunet.preprocessing.intensities import Scaling

_FIELD_SPACING_MM = 25.0
_TILTED_SHARE = 0.5


@dataclass(frozen=True)
class Warp:
    """Where each voxel of a patch is read, in mm along the scan's axes from the patch's centre.

    It is a pass through the slices and then one within them, which is several times faster than a 3D grid_sample.
    """

    x_mm: Array
    y_mm: Array
    """Both (z, y, x). Unless the patch is tilted, one map serves every slice."""
    z_mm: Array
    slope: float = 0.0
    """What each mm of y adds to z."""

    @classmethod
    def draw(cls, stage: StagePlan, random: Generator) -> "Warp":
        plan = stage.training.augmentation
        zoom = random.uniform(-1, 1) * np.array([plan.scale, plan.scale, plan.slice_scale])
        steps_mm = np.multiply(stage.spacing_mm, 1 + zoom + random.uniform(-1, 1, 3) * plan.stretch)
        if plan.flip and random.random() < 0.5:
            steps_mm[0] *= -1
        x, y, z = (
            np.arange(-(size // 2), size - size // 2, dtype=np.float32) * step
            for size, step in zip(stage.patch_size, steps_mm.tolist(), strict=True)
        )
        rotated = random.random() < plan.rotation_probability
        cos, sin = _cos_and_sin(random.uniform(-1, 1) * plan.rotation_degrees * rotated)
        shift_x, shift_y = (random.uniform(-1, 1) * plan.shift * abs(along[-1] - along[0]) for along in (x, y))
        x, y = x[None, None], y[None, :, None]
        warp = cls(cos * x - sin * y + shift_x, sin * x + cos * y + shift_y, z)
        if plan.tilt_degrees and random.random() < _TILTED_SHARE:
            warp = warp.tilted(random.uniform(-1, 1) * plan.tilt_degrees)
        return warp.bent(plan.elastic_mm, random)

    def tilted(self, degrees: float) -> "Warp":
        """About the left-right axis, as when slices are angled to the rectum."""
        cos, sin = _cos_and_sin(degrees)
        y_mm = cos * self.y_mm - sin * self.z_mm[:, None, None]
        return Warp(np.broadcast_to(self.x_mm, y_mm.shape), y_mm, self.z_mm / cos, sin / cos)

    def bent(self, amplitude_mm: float, random: Generator) -> "Warp":
        if not amplitude_mm:
            return self
        spans_mm = (np.ptp(self.z_mm), np.ptp(self.y_mm[0, :, 0]), np.ptp(self.x_mm[0, 0]))
        knots = [round(span / _FIELD_SPACING_MM) + 2 for span in spans_mm]
        field = smooth_field(2, knots, self.x_mm.shape, amplitude_mm * random.random(), random)
        return replace(self, x_mm=self.x_mm + field[0], y_mm=self.y_mm + field[1])

    def mistaken(self, error_mm: float, random: Generator) -> "Warp":
        """Shifted, stretched and bent about as a locator's gland is wrong on a new scan."""
        error_mm *= random.uniform(0, 2)
        shifts_mm = (random.normal(0, error_mm / 2, 3) * (1, 1, 1.5)).tolist()
        stretches = (1 + random.normal(0, error_mm / 50, 3)).tolist()
        x, y, z = (
            along * stretch + shift
            for along, stretch, shift in zip((self.x_mm, self.y_mm, self.z_mm), stretches, shifts_mm, strict=True)
        )
        return Warp(x, y, z, self.slope).bent(2 * error_mm, random)


class Reader:
    """Reads one patch from arrays on one grid. Only the box that it needs leaves the disk, as it is stored."""

    def __init__(self, warp: Warp, grid: Grid, centre_mm: Array, device: torch.device) -> None:
        self.device, self.shape_zyx = device, grid.shape_zyx
        step_x, step_y, step_z = grid.spacing_mm
        centre_z, self._centre_y, centre_x = grid.index_zyx(centre_mm).tolist()
        self._x, self._y = warp.x_mm / step_x + centre_x, warp.y_mm / step_y + self._centre_y
        self._z, self._slope = warp.z_mm / step_z + centre_z, warp.slope * step_y / step_z
        columns, rows = _reach(self._x, self.shape_zyx[2]), _reach(self._y, self.shape_zyx[1])
        z_by_row = self._z_at(np.arange(*rows, dtype=np.float32)[None, :, None]).swapaxes(0, 1)
        slices = _reach(z_by_row, self.shape_zyx[0])
        self._window = (slice(None), *bounding_box_to_slice([slices, rows, columns]))

        distance = np.abs(np.arange(*slices, dtype=np.float32) - z_by_row.clip(0, self.shape_zyx[0] - 1))
        self._through = self._placed(np.maximum(1 - distance, 0) * _within(z_by_row, self.shape_zyx[0], 0.5))
        self._in_plane = torch.stack(
            [
                self._placed(at) * (2 / (stop - start)) + ((1 - 2 * start) / (stop - start) - 1)
                for at, (start, stop) in ((self._x, columns), (self._y, rows))
            ],
            -1,
        )

    def __call__(self, array: Array, scaling: Scaling | None = None) -> Tensor:
        """From (channel, z, y, x), with zeros outside it."""
        cut = self._placed(array[self._window].copy()).float()
        if scaling:
            cut = scaling.apply(cut)
        if self._slope:
            slices = (self._through @ cut.transpose(1, 2)).permute(2, 0, 1, 3)
            return functional.grid_sample(slices, self._in_plane, align_corners=False).transpose(0, 1)
        slices = (self._through @ cut.flatten(2)).view(1, -1, *cut.shape[2:])
        return functional.grid_sample(slices, self._in_plane, align_corners=False)[0].unflatten(0, (len(cut), -1))

    def inside(self, truncation: float, random: Generator) -> Tensor:
        """1 within the scan. With the chance `truncation`, the scan ends early on one side, as a tight one would."""
        indices = (self._z_at(self._y), self._y, self._x)
        masks = [_within(*axis) for axis in zip(indices, self.shape_zyx, (0.5, 0, 0), strict=True)]
        if truncation and random.random() < truncation:
            axis = random.choice([0, 0, 1, 2])
            along = indices[axis] * random.choice([-1, 1]).item()
            masks[axis] &= along > along.min() + random.uniform(0.1, 0.45) * np.ptp(along)
        return self._placed(masks[0]).float() * self._placed(masks[1] & masks[2]).float()

    def _z_at(self, y: Array) -> Array:
        z = self._z[:, None, None]
        return z + self._slope * (y - self._centre_y) if self._slope else z

    def _placed(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    return float(np.cos(np.radians(degrees))), float(np.sin(np.radians(degrees)))


def _reach(indices: Array, length: int) -> list[int]:
    return [min(max(int(indices.min()), 0), length - 1), max(min(int(indices.max()) + 2, length), 1)]


def _within(indices: Array, length: int, slack: float) -> Array:
    return (indices >= -slack) & (indices <= length - 1 + slack)


def smooth_field(
    channels: int, knots_zyx: list[int], shape_zyx: tuple[int, ...], deviation: float, random: Generator
) -> Array:
    slices, rows, columns = shape_zyx
    noise = random.standard_normal((channels, knots_zyx[0] if slices > 1 else 1, *knots_zyx[1:]), np.float32)
    if slices > 1:
        noise = np.einsum("zk,ckyx->czyx", _spline(knots_zyx[0], slices), noise)
    return _spline(knots_zyx[1], rows) @ (noise * deviation) @ _spline(knots_zyx[2], columns).T


@cache
def _spline(knots: int, length: int) -> Array:
    """Takes values at evenly spread knots to a smooth curve through them."""
    spline = CubicSpline(np.linspace(0, length, knots), np.eye(knots), bc_type="natural")
    return spline(np.arange(length)).astype(np.float32)

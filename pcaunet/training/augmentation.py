"""Random changes of a patch's shape and intensities."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgenerators.augmentations import color_augmentations
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional

from pcaunet.geometry import Array, Grid, Size
from pcaunet.plan import AugmentationPlan, StagePlan
from pcaunet.preprocessing.intensities import Scaling

_FIELD_SPACING_MM = 25.0


@dataclass(frozen=True)
class Warp:
    """Where each voxel of a patch is read, in mm along the scan's axes from the patch's centre.

    Thick slices are only stretched, never tilted. All of them share one in-plane map, so one 2D grid_sample serves.
    """

    x_mm: Array
    y_mm: Array
    """Both (y, x)."""
    z_mm: Array

    @classmethod
    def draw(cls, stage: StagePlan, random: Generator) -> "Warp":
        plan = stage.training.augmentation
        zoom = random.uniform(-1, 1) * np.array([plan.scale, plan.scale, plan.slice_scale])
        steps_mm = np.multiply(stage.spacing_mm, 1 + zoom + random.uniform(-1, 1, 3) * plan.stretch)
        if plan.flip and random.random() < 0.5:
            steps_mm[0] *= -1
        x, y, z = ((np.arange(size) - size // 2) * step for size, step in zip(stage.patch_size, steps_mm, strict=True))
        rotated = random.random() < plan.rotation_probability
        angle = np.radians(random.uniform(-1, 1) * plan.rotation_degrees * rotated)
        shift_mm = random.uniform(-1, 1, 2) * plan.shift * (np.ptp(x), np.ptp(y))
        return cls(
            np.cos(angle) * x - np.sin(angle) * y[:, None] + shift_mm[0],
            np.sin(angle) * x + np.cos(angle) * y[:, None] + shift_mm[1],
            z,
        ).bent(plan.elastic_mm, random)

    def bent(self, amplitude_mm: float, random: Generator) -> "Warp":
        if not amplitude_mm:
            return self
        knots = [round(np.ptp(along) / _FIELD_SPACING_MM) + 2 for along in (self.y_mm, self.x_mm)]
        field = _smooth_field(2, knots, self.x_mm.shape, random) * (amplitude_mm * random.random())
        return Warp(self.x_mm + field[0], self.y_mm + field[1], self.z_mm)

    def mistaken(self, error_mm: float, random: Generator) -> "Warp":
        """Shifted, stretched and bent about as a locator's gland is wrong on a new scan."""
        error_mm *= random.uniform(0, 2)
        shift_mm, stretch = random.normal(0, error_mm / 2, 3) * (1, 1, 1.5), 1 + random.normal(0, error_mm / 50, 3)
        moved = (along * stretch[axis] + shift_mm[axis] for axis, along in enumerate((self.x_mm, self.y_mm, self.z_mm)))
        return Warp(*moved).bent(2 * error_mm, random)

    def over(self, grid: Grid, centre_mm: Array) -> "Reader":
        centre = grid.index_zyx(centre_mm)
        along = zip((self.z_mm, self.y_mm, self.x_mm), grid.spacing_mm[::-1], centre, strict=True)
        return Reader([offsets_mm / spacing + middle for offsets_mm, spacing, middle in along], grid.shape_zyx)


class Reader:
    """Reads one patch from arrays on one grid. Only the box that it needs is touched on disk."""

    def __init__(self, indices_zyx: list[Array], shape_zyx: Size) -> None:
        z, y, x = indices_zyx
        self.box = [
            [min(max(int(at.min()), 0), length - 1), max(min(int(at.max()) + 2, length), 1)]
            for at, length in zip(indices_zyx, shape_zyx, strict=True)
        ]
        unit = [
            (2 * (at - start) + 1) / (stop - start) - 1 for at, (start, stop) in ((x, self.box[2]), (y, self.box[1]))
        ]
        self.in_plane = torch.from_numpy(np.stack(unit, -1, dtype=np.float32))[None]
        within = (z >= -0.5) & (z <= shape_zyx[0] - 0.5)
        distance = np.abs(np.arange(*self.box[0]) - np.clip(z, 0, shape_zyx[0] - 1)[:, None])
        self.through = torch.from_numpy(np.maximum(1 - distance, 0) * within[:, None]).float()
        within_plane = (y >= 0) & (y <= shape_zyx[1] - 1) & (x >= 0) & (x <= shape_zyx[2] - 1)
        self.inside = torch.from_numpy(within).float()[:, None, None] * torch.from_numpy(within_plane).float()

    def __call__(self, array: Array, scaling: Scaling | None = None) -> Tensor:
        """From (channel, z, y, x), with zeros outside it."""
        cut = torch.from_numpy(np.array(crop_and_pad_nd(array, self.box))).float()
        if scaling:
            cut = torch.from_numpy(scaling.apply(cut.numpy()))
        planes = functional.grid_sample(cut.flatten(0, 1)[None], self.in_plane, align_corners=False)
        return (self.through @ planes.reshape(*cut.shape[:2], -1)).unflatten(2, planes.shape[2:])


def _smooth_field(channels: int, knots: list[int], shape_yx: tuple[int, ...], random: Generator) -> Array:
    noise = random.standard_normal((channels, *knots), np.float32)
    return _spline(knots[0], shape_yx[0]) @ noise @ _spline(knots[1], shape_yx[1]).T


@cache
def _spline(knots: int, length: int) -> Array:
    """Takes values at evenly spread knots to a smooth curve through them."""
    spline = CubicSpline(np.linspace(0, length, knots), np.eye(knots), bc_type="natural")
    return spline(np.arange(length)).astype(np.float32)


def vary_intensities(image: Array, plan: AugmentationPlan, quantitative: bool, random: Generator) -> Array:
    """One normalised (1, z, y, x) channel, changed in place."""
    # ADC values mean the same on every scanner, so they vary far less.
    strength = plan.intensity * (0.3 if quantitative else 1.0)
    if not strength:
        return image
    if random.random() < 0.15:
        blurred = gaussian_filter(image, (0, 0, *[random.uniform(0.4, 0.6 + 0.6 * strength)] * 2))
        image = blurred if random.random() < 0.6 else 2 * image - blurred
    if random.random() < 0.4 and np.ptp(image) > 1e-3:
        spread = 1 + 0.5 * strength
        image = color_augmentations.augment_gamma(
            image, (1 / spread, spread), invert_image=random.random() < 0.5, retain_stats=True
        )
    if random.random() < 0.4:
        image += _smooth_field(1, [3, 3], image.shape[2:], random) * (0.3 * strength)
    if random.random() < 0.2:
        image += random.standard_normal(image.shape, np.float32) * random.uniform(0, 0.25 * strength)
    gain = 1 + 0.25 * strength
    image = color_augmentations.augment_brightness_multiplicative(image, (1 / gain, gain))
    return color_augmentations.augment_brightness_additive(image, 0.0, 0.15 * strength)

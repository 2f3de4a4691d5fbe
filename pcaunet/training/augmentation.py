"""Random changes of a patch's shape and intensities."""

from dataclasses import dataclass

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgenerators.augmentations import color_augmentations, noise_augmentations
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from pcaunet.geometry import Array, Grid
from pcaunet.plan import AugmentationPlan, StagePlan
from pcaunet.preprocessing.intensities import Scaling

_FIELD_SPACING_MM = 25.0


@dataclass(frozen=True)
class Warp:
    """Where each voxel of a patch is read, in mm along the scan's axes from the patch's centre.

    Thick slices are only stretched, never tilted. All of them share one in-plane map, so one 2D grid_sample serves.
    """

    in_plane_mm: Array
    """(y, x, 2), holding x and y."""
    through_mm: Array

    @classmethod
    def draw(cls, stage: StagePlan, random: Generator) -> "Warp":
        plan = stage.training.augmentation
        x, y, z = (
            (np.arange(length, dtype=np.float32) - length // 2) * spacing
            for length, spacing in zip(stage.patch_size, stage.spacing_mm, strict=True)
        )
        angle = np.radians(random.uniform(-1, 1) * plan.rotation_degrees) * (
            random.random() < plan.rotation_probability
        )
        zoom = random.uniform(-1, 1)
        stretch = 1 + zoom * plan.scale + random.uniform(-1, 1, 2) * plan.stretch
        if plan.flip and random.random() < 0.5:
            stretch[0] *= -1
        matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * stretch
        shift_mm = random.uniform(-1, 1, 2) * plan.shift * (np.ptp(x), np.ptp(y))
        in_plane_mm = np.stack(np.meshgrid(x, y), -1) @ matrix.T + shift_mm
        slice_stretch = 1 + zoom * plan.slice_scale + random.uniform(-1, 1) * plan.stretch
        return cls(in_plane_mm, z * slice_stretch).bent(plan.elastic_mm, random)

    def bent(self, amplitude_mm: float, random: Generator) -> "Warp":
        if not amplitude_mm:
            return self
        knots = [round(np.ptp(self.in_plane_mm[..., axis]) / _FIELD_SPACING_MM) + 2 for axis in (1, 0)]
        field = _smooth_field(2, knots, self.in_plane_mm.shape[:2], random) * amplitude_mm * random.random()
        return Warp(self.in_plane_mm + np.moveaxis(field, 0, -1), self.through_mm)

    def mistaken(self, error_mm: float, random: Generator) -> "Warp":
        """Shifted, stretched and bent about as a locator's gland is wrong on a new scan."""
        error_mm *= random.uniform(0, 2)
        shift_mm, stretch = random.normal(0, error_mm / 2, 3), 1 + random.normal(0, error_mm / 50, 3)
        moved = Warp(self.in_plane_mm * stretch[:2] + shift_mm[:2], self.through_mm * stretch[2] + 1.5 * shift_mm[2])
        return moved.bent(2 * error_mm, random)

    def read(self, array: Array, grid: Grid, centre_mm: Array, scaling: Scaling | None = None) -> Tensor:
        """A patch of a (channel, z, y, x) array, zero outside it. Only the box that it needs is read from disk."""
        slices, in_plane = self._indices(grid, centre_mm)
        box = [[int(np.floor(at.min())), int(at.max()) + 2] for at in (slices, in_plane[..., 1], in_plane[..., 0])]
        box = [
            [min(max(start, 0), length - 1), max(min(stop, length), 1)]
            for (start, stop), length in zip(box, grid.shape_zyx, strict=True)
        ]
        cut = torch.from_numpy(np.array(crop_and_pad_nd(array, box))).float()
        if scaling:
            cut = torch.from_numpy(scaling.apply(cut.numpy()))
        unit = (2 * (in_plane - (box[2][0], box[1][0])) + 1) / (cut.shape[3], cut.shape[2]) - 1
        planes = functional.grid_sample(
            cut.flatten(0, 1)[None], torch.from_numpy(unit).float()[None], align_corners=False
        )
        within = (slices >= -0.5) & (slices <= grid.shape_zyx[0] - 0.5)
        distance = np.abs(np.arange(*box[0]) - np.clip(slices, 0, grid.shape_zyx[0] - 1)[:, None])
        weights = torch.from_numpy(np.maximum(1 - distance, 0) * within[:, None]).float()
        return (weights @ planes.reshape(*cut.shape[:2], -1)).unflatten(2, in_plane.shape[:2])

    def inside(self, grid: Grid, centre_mm: Array) -> Tensor:
        slices, in_plane = self._indices(grid, centre_mm)
        within = (slices >= -0.5) & (slices <= grid.shape_zyx[0] - 0.5)
        within_plane = ((in_plane >= 0) & (in_plane <= np.subtract(grid.size_xyz[:2], 1))).all(-1)
        return torch.from_numpy(within[:, None, None] & within_plane).float()

    def _indices(self, grid: Grid, centre_mm: Array) -> tuple[Array, Array]:
        z, y, x = grid.index_zyx(centre_mm)
        return self.through_mm / grid.spacing_mm[2] + z, self.in_plane_mm / grid.spacing_mm[:2] + (x, y)


def _smooth_field(channels: int, knots: list[int], shape_yx: tuple[int, ...], random: Generator) -> Array:
    noise = torch.from_numpy(random.standard_normal((1, channels, *knots), np.float32))
    return functional.interpolate(noise, shape_yx, mode="bicubic", align_corners=True)[0].numpy()


def vary_intensities(image: Array, plan: AugmentationPlan, quantitative: bool, random: Generator) -> Array:
    """One normalised (1, z, y, x) channel, changed in place."""
    # ADC values mean the same on every scanner, so they vary far less.
    strength = plan.intensity * (0.3 if quantitative else 1.0)
    if not strength:
        return image
    if random.random() < 0.15:
        blurred = noise_augmentations.gaussian_filter(image, (0, 0, *[random.uniform(0.4, 0.6 + 0.6 * strength)] * 2))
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

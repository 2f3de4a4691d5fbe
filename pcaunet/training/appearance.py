"""Random changes of a patch's intensities, on any device. Every draw is made on the host, so devices agree."""

from functools import cache

import numpy as np
import torch
from batchgenerators.augmentations import color_augmentations
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from pcaunet.plan import AugmentationPlan
from pcaunet.training.warp import smooth_field


def vary_intensities(image: Tensor, plan: AugmentationPlan, quantitative: bool, random: Generator) -> Tensor:
    """One normalised (1, z, y, x) channel, which may be changed in place."""
    # ADC values mean the same on every scanner, so they vary far less.
    strength = plan.intensity * (0.3 if quantitative else 1.0)
    if not strength:
        return image
    if plan.tissue_contrast and not quantitative and random.random() < 0.5:
        image = _other_contrast(image, plan.tissue_contrast, random)
    if random.random() < 0.15 * max(strength, 1):
        blurred = _blurred(image, random.uniform(0.4, 0.6 + 0.6 * strength))
        image = blurred if random.random() < 0.6 else 2 * image - blurred
    if random.random() < 0.4:
        sign = 1 if random.random() < 0.5 else -1
        image = sign * _gamma(sign * image, (1 + 0.5 * strength) ** random.uniform(-1, 1))
    if random.random() < 0.4:
        image += _shading(image, 0.3 * strength, random)
    if random.random() < 0.2 * max(strength, 1):
        start = random.integers(image.numel())
        noise = _noise(2 * image.numel(), image.device)[start : start + image.numel()]
        image.add_(noise.view(image.shape), alpha=random.uniform(0, 0.25 * strength))
    gain = 1 + 0.25 * strength
    image = color_augmentations.augment_contrast(image, (1 / gain, gain), preserve_range=False, p_per_channel=0.15)
    image = color_augmentations.augment_brightness_multiplicative(image, (1 / gain, gain))
    return color_augmentations.augment_brightness_additive(image, 0.0, 0.15 * strength)


def _other_contrast(image: Tensor, strength: float, random: Generator) -> Tensor:
    """A wavy curve that differs from place to place. Under another sequence, tissues can change their order."""
    wave = torch.sin(image * random.uniform(0.7, 2.0) + random.uniform(0, 2 * np.pi))
    return image + wave * (_shading(image, 0.4 * strength, random) + random.normal(0, 0.4 * strength))


def _blurred(image: Tensor, sigma_voxels: float) -> Tensor:
    rows, columns = (image.new_tensor(gaussian_filter1d(np.eye(length), sigma_voxels)) for length in image.shape[2:])
    return rows.T @ image @ columns


def _gamma(image: Tensor, gamma: float) -> Tensor:
    """With the mean and the deviation kept. batchgenerators' works on the host alone."""
    curved = (image - image.min() + 1e-6).log_().mul_(gamma).exp_()
    curved, mean = curved - curved.mean(), image.mean()
    return curved * ((image - mean).norm() / (curved.norm() + 1e-8)) + mean


def _shading(image: Tensor, deviation: float, random: Generator) -> Tensor:
    return image.new_tensor(smooth_field(1, [1, 3, 3], (1, *image.shape[2:]), deviation, random))


@cache
def _noise(length: int, device: torch.device) -> Tensor:
    """Each patch takes another stretch of it, which costs less than fresh draws."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(length, np.float32)).to(device)

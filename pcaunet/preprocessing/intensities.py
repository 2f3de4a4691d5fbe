"""Making intensities comparable between scanners, for training and prediction alike.

`standardise` needs no gland, so its result can be cached. `Scaling` is measured in the crop around the located gland.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from scipy import ndimage

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.plan import Normalisation
from pcaunet.scan import Channel

if TYPE_CHECKING:
    from torch import Tensor

Images = TypeVar("Images", Array, "Tensor")
ADC_UNIT = 1000.0
CLIP = 5.0
"""In standard deviations: a few extreme voxels must not reach the network."""
_SAMPLES = 30_000
_BIAS_SPACING_MM = (8.0, 8.0, 8.0)
_BIAS_SIGMA_MM = 20.0
_DARK = 0.1


def sample_of(array: Array) -> Array:
    """Enough finite voxels for percentiles, evenly spread."""
    step = max(1, round((array.size / _SAMPLES) ** 0.5))
    values = array[..., step // 2 :: step, step // 2 :: step].astype(np.float32).ravel()
    return values[np.isfinite(values)]


def standardise(volume: Volume, channel: Channel, method: Normalisation, grid: Grid) -> Array:
    """On `grid`, with values near 1 whatever the scanner's scale and offset, and NaN where the image ends."""
    volume = volume.canonical()
    if channel == "adc":
        return np.clip(volume.resampled(grid, fill=np.nan).array / ADC_UNIT, 0, 4)
    floor, high, ceiling = np.percentile(sample_of(volume.array), [0.5, 95, 99.98]).tolist()
    span = (high - floor) or (ceiling - floor) or 1.0
    # Twice the ceiling spares small bright lesions and stops a spike from spreading as it is resampled.
    volume = volume.with_array(volume.array - floor)
    volume.array.clip(0, 2 * (ceiling - floor), out=volume.array)
    placed = volume.resampled(grid, fill=np.nan).array / np.float32(span)
    if method != "local":
        return placed
    # Coil sensitivity multiplies the signal and varies slowly. An endorectal coil's spans a factor of ten.
    coarse = volume.resampled(volume.grid.with_spacing(_BIAS_SPACING_MM))
    smooth = ndimage.gaussian_filter(coarse.array / np.float32(span), _BIAS_SIGMA_MM / _BIAS_SPACING_MM[0])
    padded = Volume(np.pad(smooth, 1, "edge"), coarse.grid.cropped([(-1, length + 1) for length in smooth.shape]))
    bias = padded.resampled(grid).array
    return np.log(placed / (bias + _DARK * smooth.mean()) + 0.3)


@dataclass(frozen=True)
class Scaling:
    """An offset and a scale for each channel."""

    offsets: tuple[float, ...]
    scales: tuple[float, ...]

    @classmethod
    def measure(
        cls,
        images: Array,
        methods: Mapping[Channel, Normalisation],
        population: Mapping[Channel, Sequence[float]],
    ) -> "Scaling":
        pairs = [
            population[channel] if method == "population" else _mean_and_deviation(image)
            for image, (channel, method) in zip(images, methods.items(), strict=True)
        ]
        return cls(tuple(float(pair[0]) for pair in pairs), tuple(float(pair[1]) for pair in pairs))

    def apply(self, images: Images) -> Images:
        """In the operations that arrays and tensors share, so that training can do it on its device."""
        scaled = images * 1.0
        for channel, offset, scale in zip(scaled, self.offsets, self.scales, strict=True):
            channel -= offset
            channel /= scale
        scaled = scaled.clip(-CLIP, 2 * CLIP)
        scaled[scaled != scaled] = 0
        return scaled


def _mean_and_deviation(image: Array) -> tuple[float, float]:
    values = sample_of(image)
    return (values.mean(), values.std() or 1.0) if values.size else (0.0, 1.0)

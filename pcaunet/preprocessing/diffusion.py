"""The mono-exponential model S = S0·exp(−b·ADC), with b in s/mm² and ADC in 1e-6 mm²/s."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcaunet.geometry import Array, Volume

HIGHEST_ADC = 4000.0
"""Free water at body temperature has about 3000; anything far above it is noise."""
LOWEST_TISSUE_ADC = 400.0
ADC_FACTORS = {"m2/s": 1e12, "mm2/s": 1e6, "1e-3": 1e3, "1e-6": 1.0, "1e-9": 1e-3}
"""From each unit to ours, the largest unit first."""
_PER_ADC_UNIT = 1e-6
_SIGNAL_FLOOR = 1e-4
"""Of the mean signal. It keeps the logarithm of a zero finite, at any intensity scale."""


@dataclass(frozen=True)
class Decay:
    """Each voxel's decay curve, by its rate and one point on it."""

    adc: Volume
    signal: Array
    b_value: float

    def at(self, b_value: float) -> Volume:
        rate = np.float32((self.b_value - b_value) * _PER_ADC_UNIT)
        return self.adc.with_array(self.signal * np.exp(rate * np.clip(self.adc.array, 0, HIGHEST_ADC)))


def fit_decay(images: Sequence[Volume], b_values: Sequence[float]) -> Decay:
    """Unweighted least squares on the logarithm, which matches scanners' own maps best. The images share a grid."""
    mean_b = float(np.mean(b_values))
    offsets = np.subtract(b_values, mean_b)
    weights = np.stack([-offsets / (offsets @ offsets) / _PER_ADC_UNIT, np.full(len(offsets), 1 / len(offsets))])
    lowest = images[int(np.argmin(b_values))].array
    logs = np.stack([image.array for image in images], dtype=np.float32)
    np.log(np.maximum(logs, np.abs(lowest).mean(dtype=np.float32) * _SIGNAL_FLOOR, out=logs), out=logs)
    adc, mean_log = np.tensordot(weights.astype(np.float32), logs, 1)
    has_signal = lowest > 0
    return Decay(images[0].with_array(np.clip(adc, 0, HIGHEST_ADC) * has_signal), np.exp(mean_log) * has_signal, mean_b)


def tissue_values(image: Volume) -> tuple[float, float]:
    """The median and 99th percentile of the positive voxels in the middle half of each axis, or else anywhere."""
    middle = image.array[tuple(slice(length // 4, length - length // 4) for length in image.array.shape)]
    for part in (middle, image.array):
        if (values := part[part > part.max() * 1e-6]).size:
            median, top = np.percentile(values, [50, 99]).tolist()
            return median, top
    return 0.0, 0.0


def infer_adc_unit(image: Volume) -> str | None:
    """The largest unit that keeps most voxels below free water, if the brightest then reach that of tissue."""
    median, top = tissue_values(image)
    unit = next((unit for unit, factor in ADC_FACTORS.items() if median * factor < HIGHEST_ADC), None)
    return unit if unit and top * ADC_FACTORS[unit] >= LOWEST_TISSUE_ADC else None

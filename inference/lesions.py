"""Lesion candidates from a probability map, by PI-CAI's dynamic threshold."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from pcaunet.geometry import Array, Volume
from pcaunet.model import Calibration
from pcaunet.plan import DetectionPlan
from pcaunet.prediction import Detection

Window = tuple[slice, ...]
_NEIGHBOURS = np.ones((3, 3, 3), bool)


def detect(probability: Volume, plan: DetectionPlan, calibration: Calibration | None) -> Detection:
    candidates = np.zeros(probability.grid.shape_zyx, np.uint8)
    peaks: list[float] = []
    for window, region, peak in _regions(probability, plan):
        # What touches a candidate is its fading rim, not a second lesion.
        if candidates[window].any() and candidates[window][_grown(region)].any():
            continue
        peaks.append(peak)
        candidates[window][region] = len(peaks)
        if len(peaks) == min(plan.most_candidates, np.iinfo(candidates.dtype).max):
            break
    scores = np.asarray(calibration.score(peaks) if calibration else peaks, np.float32)
    for later in range(1, len(scores)):  # Saturated peaks tie, and the detection map must keep their order.
        scores[later] = min(scores[later], np.nextafter(scores[later - 1], np.float32(0)))
    return Detection(
        candidates=probability.with_array(candidates),
        scores=tuple(scores.tolist()),
        threshold=calibration.threshold if calibration else plan.uncalibrated_threshold,
        calibrated=calibration is not None,
    )


def _regions(probability: Volume, plan: DetectionPlan) -> Iterator[tuple[Window, Array, float]]:
    """Takes away the region around the highest remaining peak, again and again."""
    remaining = probability.array.astype(np.float32, order="C")
    row_peaks = remaining.max(axis=2)  # Finding the next peak then needs no pass over the volume.
    if not np.isfinite(row_peaks).all():
        raise ValueError("the lesion probabilities are not finite")
    while (peak := float(row_peaks.max())) >= plan.lowest_peak:
        z, y = np.unravel_index(row_peaks.argmax(), row_peaks.shape)
        window, region = _region_at(remaining, np.array([z, y, remaining[z, y].argmax()]), peak / plan.peak_divisor)
        values = remaining[window]
        if np.count_nonzero(region) * probability.grid.voxel_ml * 1000 >= plan.smallest_lesion_mm3 - 1e-6:
            yield window, region, peak
            values[region] = 0
        else:
            # A speck sinks to the level around it, so it neither hides nor holes a lesion that it lies in.
            values[region] = values[_grown(region) & ~region].max(initial=0)
        row_peaks[window[:2]] = remaining[window[:2]].max(axis=2)


def _region_at(array: Array, seed_zyx: Array, threshold: float) -> tuple[Window, Array]:
    """The seed's component at the threshold, in a window that is widened until it holds its neighbours too."""
    start, stop = seed_zyx - 2, seed_zyx + 3
    while True:
        start, stop = np.maximum(start, 0), np.minimum(stop, array.shape)
        window = tuple(map(slice, start, stop))
        numbers, _ = ndimage.label(array[window] >= threshold, _NEIGHBOURS)
        region = numbers == numbers[tuple(seed_zyx - start)]
        cut_before = np.array([region[0].any(), region[:, 0].any(), region[:, :, 0].any()]) & (start > 0)
        cut_after = np.array([region[-1].any(), region[:, -1].any(), region[:, :, -1].any()]) & (stop < array.shape)
        if not (cut_before.any() or cut_after.any()):
            return window, region
        start, stop = start - cut_before * (stop - start), stop + cut_after * (stop - start)


def _grown(region: Array) -> Array:
    return ndimage.maximum_filter(region, size=3, mode="constant")

"""The geometry of small histograms. templates/parts.html draws them as inline SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcaunet.fingerprint import Spread

_BINS = 31


@dataclass(frozen=True)
class Histogram:
    """Places and heights run from 0 to 100."""

    measure: str
    start: float
    stop: float
    median: float
    bars: list[tuple[float, float, int]]
    """The left edge, height and count of each bin that is not empty."""
    reference: Spread | None
    bar_width: float = 100 / _BINS

    @classmethod
    def of(cls, measure: str, values: Sequence[float], reference: Spread | None = None) -> "Histogram":
        """`reference` is drawn behind the bars, on the same axis."""
        shown = [*values, *((reference.low, reference.high) if reference else ())]
        low, high = min(shown), max(shown)
        # A nearly constant measure must look constant, not have its rounding errors magnified.
        half = max(0.55 * (high - low), 0.15 * max(abs(low), abs(high)), 1e-2)
        start, stop = (low + high) / 2 - half, (low + high) / 2 + half
        start = max(start, 0.0) if low >= 0 else start
        counts, _ = np.histogram(values, _BINS, (start, stop))
        bars = [(100 * at / _BINS, 100 * count / counts.max(), int(count)) for at, count in enumerate(counts) if count]
        return cls(measure, start, stop, float(np.median(values)), bars, reference)

    def place(self, value: float) -> float:
        return 100 * (value - self.start) / (self.stop - self.start)

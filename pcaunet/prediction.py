"""What the predictor returns for one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcaunet.geometry import Grid, Volume
from pcaunet.scan import Scan


@dataclass(frozen=True, kw_only=True)
class Detection:
    candidates: Volume
    """uint8: candidate k has the value k, and 1 is the likeliest. No two touch."""
    scores: tuple[float, ...]
    """Of candidates 1, 2, ..., falling."""
    threshold: float
    calibrated: bool

    @property
    def lesion_count(self) -> int:
        return sum(score >= self.threshold for score in self.scores)

    @property
    def case_score(self) -> float:
        return max(self.scores, default=0.0)

    @property
    def lesions(self) -> Volume:
        """The candidates at or above the threshold, with their numbers."""
        numbers = self.candidates.array
        return self.candidates.with_array(numbers * (numbers <= self.lesion_count))

    @property
    def detection_map(self) -> Volume:
        """Every candidate, filled with its score."""
        return self.candidates.with_array(np.array((0.0, *self.scores), np.float32)[self.candidates.array])


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Every volume lies on `grid`, a box of the T2W's grid around the gland. `on_t2w` gives the whole grid."""

    scan: Scan
    """With the diffusion images where registration put them."""
    grid: Grid
    probabilities: Mapping[str, Volume]
    """By class."""
    gland: Volume | None = None
    zones: Volume | None = None
    detection: Detection | None = None
    maps: Mapping[str, Volume] = field(default_factory=dict)
    """"uncertainty", "prior" and what hooks add, such as "gradcam_lesion". Each is written as <name>.nii.gz."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What hooks add to case.json."""
    member_agreement: float | None = None
    """The lowest Dice between one member's gland and the ensemble's; None with one member."""
    warnings: tuple[str, ...] = ()
    """Doubts that arose in prediction; the scan has its own."""
    remarks: tuple[str, ...] = ()

    def on_t2w(self, volume: Volume) -> Volume:
        return volume.resampled(self.scan.t2w.grid, "nearest")

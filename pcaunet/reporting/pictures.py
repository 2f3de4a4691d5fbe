"""From voxels to pixels. Volumes are canonical, so an axial slice has the patient's right on the left."""

import numpy as np

from pcaunet.geometry import Array

COLOURS = {"gland": "#38d6f5", "pz": "#8ee85a", "tz": "#c9a2ff", "lesion": "#ff4d5e"}


def grey(values: Array, low: float, high: float) -> Array:
    """uint8, and black where there is no value."""
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / ((high - low) or 1.0))
    return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)


def display_range(values: Array, percentiles: tuple[float, float] = (0.5, 99.5)) -> tuple[float, float]:
    finite = values[np.isfinite(values)].astype(np.float32)
    low, high = np.percentile(finite, percentiles) if finite.size else (0, 1)
    return float(low), float(high)


def outline_path(mask: Array) -> str:
    """An SVG path along the voxel edges of a 2D mask, in voxels: what is drawn is exactly what the file holds."""
    padded = np.pad(mask > 0, 1)
    across, down = padded[1:] != padded[:-1], (padded[:, 1:] != padded[:, :-1]).T
    return "".join(
        [
            *(f"M{start} {line}H{stop}" for line, start, stop in _runs(across)),
            *(f"M{line} {start}V{stop}" for line, start, stop in _runs(down)),
        ]
    )


def _runs(edges: Array) -> list[list[int]]:
    """The line, start and stop of each run. Every line begins and ends with False."""
    lines, places = np.nonzero(edges[:, 1:] != edges[:, :-1])
    return np.transpose([lines[::2], places[::2], places[1::2]]).tolist()

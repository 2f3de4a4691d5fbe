"""From the locator's map to the one gland that the main network is shown."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume

LOWEST_PEAK = 0.05
_SURE_PEAK = 0.8
_CLOSE_RIVAL = 0.35
_SMALLEST_GLAND_ML = 5.0
# PI-CAI's glands lie up to 62 mm from the image centre, so this only settles close calls, as against wrap-around.
_OFF_CENTRE_MM = 70.0
_RIM_VOXELS = 3


@dataclass(frozen=True)
class Location:
    gland: Volume
    """Probabilities in and just around the chosen gland."""
    box: Grid
    """Just holds the gland."""
    doubts: tuple[str, ...] = ()


def choose_location(probability: Volume) -> Location:
    """Takes the region that the locator is surest of, which need not be the largest, and says when that is doubtful."""
    peak = float(probability.array.max())
    if not peak >= LOWEST_PEAK:
        raise CaseError(
            "no prostate was found in the T2W", "Check that it is a T2-weighted scan with the prostate in view."
        )
    regions, _ = ndimage.label(probability.array >= peak / 2)
    windows = ndimage.find_objects(regions)
    boxes = [[(axis.start, axis.stop) for axis in window] for window in windows]
    off_centre_mm = np.linalg.norm(
        probability.grid.position_mm(np.mean(boxes, -1) - 0.5) - probability.grid.centre_mm, axis=1
    )
    sure_mass = np.bincount(regions.ravel(), probability.array.ravel() ** 4)[1:]
    scores = sure_mass * np.exp(-((off_centre_mm / _OFF_CENTRE_MM) ** 2) / 2)
    best, *rivals = np.argsort(-scores)

    box = probability.grid.cropped(boxes[best])
    around = probability.grid.box_over(box.widened(np.multiply(box.spacing_mm, _RIM_VOXELS)))
    gland, chosen = probability.cropped(around), Volume(regions, probability.grid).cropped(around).array == best + 1
    doubts = []
    if (confidence := gland.array[chosen].max()) < _SURE_PEAK:
        doubts.append(f"the locator is only {confidence:.0%} sure of it")
    if rivals and scores[rivals[0]] > _CLOSE_RIVAL * scores[best]:
        doubts.append("another region looks nearly as much like a prostate")
    if (volume_ml := gland.with_array(chosen).volume_ml) < _SMALLEST_GLAND_ML:
        doubts.append(f"it measures only {volume_ml:.1f} mL")
    return Location(
        gland.with_array(gland.array * ndimage.binary_dilation(chosen, iterations=_RIM_VOXELS)),
        box,
        tuple(f"the gland's location is doubtful: {doubt}" for doubt in doubts),
    )

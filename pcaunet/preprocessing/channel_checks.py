"""Checks that a case's images belong together, and are what they are said to be."""

from pathlib import Path

import numpy as np

from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume
from pcaunet.preprocessing.diffusion import infer_adc_unit

_LEAST_OVERLAP = 0.25


def share_inside(part: Grid, whole: Grid) -> float:
    """How much of one field of view lies in another."""
    samples = Grid((12, 12, 12), (1, 1, 1), direction=part.direction).centred(
        part.centre_mm, (12, 12, 12), np.divide(part.extent_mm, 12)
    )
    index = whole.index_zyx(samples.position_mm(np.indices(samples.shape_zyx).reshape(3, -1).T))
    return float(np.all((index >= -0.5) & (index <= np.subtract(whole.shape_zyx, 0.5)), axis=1).mean())


def check_overlap(t2w: Grid, diffusion: Grid, path: Path) -> None:
    overlap = max(share_inside(t2w, diffusion), share_inside(diffusion, t2w))
    if overlap < _LEAST_OVERLAP:
        distance_mm = np.linalg.norm(np.subtract(t2w.centre_mm, diffusion.centre_mm))
        raise CaseError(
            f"the diffusion image overlaps the T2W by only {overlap:.0%}; their centres lie {distance_mm:.0f} mm apart",
            "Check that both come from one examination and that their headers kept the scanner's positions.",
            path,
        )


def check_not_swapped(t2w: Volume, adc: Volume, high_b: Volume, path: Path) -> None:
    if infer_adc_unit(adc) is None and infer_adc_unit(high_b) is not None:
        raise CaseError("the ADC and high-b images appear to be swapped", "Exchange them.", path)

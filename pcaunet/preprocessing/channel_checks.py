"""Checks that a case's images belong together, and are what they are said to be."""

from pathlib import Path

import numpy as np

from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume
from pcaunet.preprocessing.diffusion import ADC_FACTORS, infer_adc_unit, tissue_values

_LEAST_OVERLAP = 0.25
_CLEAR_EVIDENCE = 0.5
_USUAL_ADC = (500, 2500)
"""The median in the middle of a pelvis."""


def share_inside(part: Grid, whole: Grid) -> float:
    """How much of one field of view lies in another."""
    samples = part.centred(part.centre_mm, (12, 12, 12), np.divide(part.extent_mm, 12))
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


def check_not_swapped(t2w: Volume, adc: Volume, high_b: Volume, path: Path) -> list[str]:
    """Refuses where the values show a swap. Where only the contrast does, it gives a warning."""
    if adc.array.shape == high_b.array.shape and np.array_equal(adc.array, high_b.array):
        raise CaseError("the ADC and high-b images are the same", "Give each channel its own image.", path)
    if not _has_adc_values(high_b):
        return []
    evidence = _adc_likeness(t2w, high_b) - _adc_likeness(t2w, adc)
    if infer_adc_unit(adc) is None or (evidence > 0 and not _has_adc_values(adc)):
        raise CaseError("the ADC and high-b images appear to be swapped", "Exchange them.", path)
    return ["the ADC and high-b images may be swapped: fluid is brighter in high-b than in ADC"] * (
        evidence > _CLEAR_EVIDENCE
    )


def _has_adc_values(image: Volume) -> bool:
    unit = infer_adc_unit(image)
    return unit is not None and _USUAL_ADC[0] < tissue_values(image)[0] * ADC_FACTORS[unit] < _USUAL_ADC[1]


def _adc_likeness(t2w: Volume, image: Volume) -> float:
    """At any intensity scale. An ADC map is brightest in fluid, as the T2W is, and free water caps its values.

    A high-b image is brightest in dense tissue, and has a long tail. Each sign is weighted to part the two by about 1.
    """
    axes = t2w.grid.canonical()
    middle = axes.centred(axes.centre_mm, (40, 40, 14), (2.5, 2.5, 3.6))
    pair = np.stack([volume.resampled(middle, fill=np.nan).array.ravel() for volume in (t2w, image)])
    anatomy, values = pair[:, np.isfinite(pair).all(0)].astype(float)
    if not values.size or not values.std():
        return 0.0
    rank_in_t2w = np.mean(anatomy < np.median(anatomy[values >= np.percentile(values, 97)]))
    skew = np.mean(((values - values.mean()) / values.std()) ** 3)
    return float(3 * rank_in_t2w - skew / 2)

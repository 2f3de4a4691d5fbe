"""One case's fingerprint. Planning and quality control both measure with this, so their numbers compare."""

import numpy as np
from scipy import ndimage

from pcaunet.fingerprint import CaseFingerprint, Intensities
from pcaunet.geometry import Grid, Volume, as_vector
from pcaunet.preprocessing.intensities import sample_of
from pcaunet.scan import Labels, Scan


def measure_scan(scan: Scan, gland: Volume | None) -> CaseFingerprint:
    """All that needs no label but the gland."""
    grid = scan.t2w.grid.canonical()
    box = gland.box_grid() if gland else None
    box = box and box.canonical()
    return CaseFingerprint(
        case_id=scan.case_id,
        patient="",
        scan_hash=scan.scan_hash,
        size_xyz=grid.size_xyz,
        obliquity_degrees=float(np.degrees(np.arccos(np.clip(grid.axes[2, 2], -1, 1)))),
        spacing_mm={name: image.grid.canonical().spacing_mm for name, image in scan.images.items()},
        intensities={name: _intensities(image, box or scan.middle_box) for name, image in scan.images.items()},
        high_b=scan.high_b,
        hbv_weighting=_hbv_weighting(scan, box) if box else None,
        volumes_ml={"gland": gland.volume_ml} if gland else {},
        gland_extent_mm=box.extent_mm if box else None,
        gland_offset_mm=as_vector(np.subtract(box.centre_mm, grid.centre_mm) @ grid.axes) if box else None,
        warnings=scan.warnings,
    )


def lesion_reach_mm(labels: Labels) -> float | None:
    """How far lesions reach beyond the box around the gland."""
    gland, lesion = (mask.box_grid() if mask else None for mask in (labels.gland, labels.lesion))
    if gland is None or lesion is None:
        return None
    corners = gland.index_zyx(lesion.corners_mm) + 0.5
    beyond = np.maximum(-corners.min(0), corners.max(0) - gland.shape_zyx) * gland.spacing_mm[::-1]
    return max(0.0, float(beyond.max()))


def _hbv_weighting(scan: Scan, box: Grid) -> float | None:
    """The b in s/mm² that would darken fluid against tissue as much as here, were both equally bright at b = 0."""
    if "adc" not in scan.images or "hbv" not in scan.images:
        return None
    grid = box.with_spacing((2.0, 2.0, 3.0))
    adc, signal = (scan.images[name].resampled(grid).array for name in ("adc", "hbv"))
    smooth = ndimage.uniform_filter(adc, (1, 3, 3))
    middle, top = np.percentile(smooth, [50, 99])
    fluid, tissue = smooth >= top, smooth <= middle
    tissue &= signal >= np.median(signal[tissue])  # Fat, muscle and air have a low ADC too, but little signal.
    bright, dark, gap = (
        np.median(signal[tissue]),
        np.median(signal[fluid]),
        np.median(adc[fluid]) - np.median(adc[tissue]),
    )
    return float(1e6 * np.log(bright / dark) / gap) if min(bright, dark, gap) > 0 else None


def _intensities(image: Volume, box: Grid) -> Intensities:
    image = image.canonical()
    near = image.cropped(image.grid.box_over(box)).array
    values = sample_of(near if near.size else image.array).astype(float)
    p01, median, p99 = np.percentile(values, [1, 50, 99])
    return Intensities(mean=values.mean(), std=values.std(), p01=p01, median=median, p99=p99)

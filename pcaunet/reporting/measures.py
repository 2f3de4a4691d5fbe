"""The numbers of one case: volumes, PSA density, and each lesion's size, place and ADC. Unknown is None, never zero."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from pcaunet.documents import Document
from pcaunet.geometry import Array, Box, Grid, Volume
from pcaunet.prediction import Detection, Prediction
from pcaunet.scan import PZ, TZ

LARGE_LESION_MM = 15.0
"""The size that parts PI-RADS 4 from 5."""
_LEVELS = ("apex", "mid", "base")
_ACROSS_MIDLINE = 0.1
_LEAST_ADC_COVER = 0.5


class LesionMeasures(Document):
    """One row of lesions.csv."""

    lesion: int
    """Its value in lesions.nii.gz."""
    score: float
    volume_ml: float
    diameter_mm: float
    at_least_15_mm: bool
    centroid_x_mm: float
    centroid_y_mm: float
    centroid_z_mm: float
    side: Literal["left", "right"] | None = None
    crosses_midline: bool | None = None
    level: Literal["apex", "mid", "base"] | None = None
    zone: Literal["PZ", "TZ", "outside"] | None = None
    sector: str | None = None
    pz_fraction: float | None = None
    tz_fraction: float | None = None
    outside_fraction: float | None = None
    adc_median: float | None = None
    adc_p10: float | None = None


class CaseMeasures(Document):
    gland_ml: float | None = None
    pz_ml: float | None = None
    tz_ml: float | None = None
    psa: float | None = None
    psa_density: float | None = None
    lesion_count: int | None = None
    case_score: float | None = None
    threshold: float | None = None
    calibrated: bool | None = None
    lesions: tuple[LesionMeasures, ...] = ()


def measure_case(prediction: Prediction, psa: float | None = None) -> CaseMeasures:
    gland, zones, detection = prediction.gland, prediction.zones, prediction.detection
    found: dict[str, Any] = {"psa": psa}
    if gland:
        found["gland_ml"] = gland_ml = gland.volume_ml
        found["psa_density"] = psa / gland_ml if psa is not None and gland_ml else None
    if zones:
        found["pz_ml"], found["tz_ml"] = (zones.with_array(zones.array == zone).volume_ml for zone in (PZ, TZ))
    if detection:
        found |= {name: getattr(detection, name) for name in ("lesion_count", "case_score", "threshold", "calibrated")}
        frame = _GlandFrame.of(gland) if gland and detection.lesion_count else None
        windows = ndimage.find_objects(detection.candidates.array) if detection.lesion_count else []
        found["lesions"] = [
            _measure_lesion(prediction, detection, number, [(axis.start, axis.stop) for axis in window], frame)
            for number, window in enumerate(windows[: detection.lesion_count], 1)
        ]
    return CaseMeasures(**found)


def axial_diameter_mm(mask: Volume) -> float:
    """The longest chord in any one axial slice, between the middles of the outer voxels' edges."""
    mask = mask.canonical()
    longest = 0.0
    for plane in mask.array[mask.array.any((1, 2))] > 0:
        # Only the ends of each row can lie on the convex hull.
        rows = np.flatnonzero(plane.any(1))
        first, last = plane[rows].argmax(1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(1)
        x = np.concatenate([first - 0.5, first, first, last + 0.5, last, last]) * mask.grid.spacing_mm[0]
        y = np.concatenate([rows, rows - 0.5, rows + 0.5] * 2) * mask.grid.spacing_mm[1]
        longest = max(longest, float(((x - x[:, None]) ** 2 + (y - y[:, None]) ** 2).max()))
    return longest**0.5


@dataclass(frozen=True)
class _GlandFrame:
    """The gland in its own box, with z towards the base, y backwards and x to the patient's left."""

    mask: Array
    grid: Grid
    midline: float

    @classmethod
    def of(cls, gland: Volume) -> "_GlandFrame | None":
        if (box := gland.bounding_box()) is None:
            return None
        gland = gland.cropped(box).canonical()
        mask = gland.array > 0
        return cls(mask, gland.grid, float(np.average(np.arange(mask.shape[2]), weights=mask.sum((0, 1)))))

    def place(self, positions_mm: Array, zone: str | None) -> dict[str, Any]:
        voxels_zyx = self.grid.index_zyx(positions_mm)
        # Rounded, so that a tie falls the same way in every axis order.
        z, y, x = voxels_zyx.mean(0).round(4)
        across = (voxels_zyx[:, 2] - self.midline).round(4)
        side = "left" if round(x - self.midline, 4) >= 0 else "right"
        level = _LEVELS[int(np.clip(3 * (z + 0.5) // len(self.mask), 0, 2))]

        # The gland narrows and leans, so sectors are cut from its outline on the lesion's own slices.
        outline = self.mask[np.unique(voxels_zyx[:, 0].round().astype(int).clip(0, len(self.mask) - 1))].any(0)
        rows, columns = np.nonzero(outline if outline.any() else self.mask.any(0))
        anterior = y < (rows.min() + rows.max()) / 2
        medial = abs(x - self.midline) < (np.ptp(columns) + 1) / 4
        part = "a" if anterior else "p" if zone == "TZ" else "pm" if medial else "pl"
        return {
            "side": side,
            "crosses_midline": bool(min((across > 0).mean(), (across < 0).mean()) >= _ACROSS_MIDLINE),
            "level": level,
            "sector": zone and f"{side} {level} {zone}{part}",
        }


def _measure_lesion(
    prediction: Prediction, detection: Detection, number: int, box: Box, frame: _GlandFrame | None
) -> LesionMeasures:
    around = detection.candidates.cropped(box)
    lesion = around.with_array(around.array == number)
    positions_mm = lesion.grid.position_mm(np.argwhere(lesion.array))
    found: dict[str, Any] = dict(
        zip(("centroid_x_mm", "centroid_y_mm", "centroid_z_mm"), positions_mm.mean(0).tolist(), strict=True)
    )
    shares, main_zone = {}, None
    if prediction.zones:
        zones = prediction.zones.cropped(box).array[lesion.array]
        shares = {"PZ": float((zones == PZ).mean()), "TZ": float((zones == TZ).mean())}
        main_zone = max(shares, key=shares.__getitem__) if zones.any() else None
    if prediction.gland:
        shares["outside"] = float((prediction.gland.cropped(box).array[lesion.array] == 0).mean())
    found |= {f"{name.lower()}_fraction": share for name, share in shares.items()}
    found["zone"] = "outside" if shares.get("outside", 0) > 0.5 else main_zone
    if frame:
        found |= frame.place(positions_mm, main_zone)
    if adc := prediction.scan.images.get("adc"):
        values = adc.resampled(lesion.grid, "nearest").array[lesion.array]
        # Scanners write 0 where the signal was too weak to fit.
        if (values > 0).mean() >= _LEAST_ADC_COVER:
            found["adc_median"], found["adc_p10"] = np.percentile(values[values > 0], [50, 10]).tolist()
    diameter_mm = round(axial_diameter_mm(lesion), 2)
    return LesionMeasures(
        lesion=number,
        score=detection.scores[number - 1],
        volume_ml=lesion.volume_ml,
        diameter_mm=diameter_mm,
        at_least_15_mm=diameter_mm >= LARGE_LESION_MM,
        **found,
    )

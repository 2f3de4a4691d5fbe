"""The pictures of one case's report. Each channel or layer is one tall image, with its slices one below the other."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.prediction import Prediction
from pcaunet.reporting.pages import picture_uri
from pcaunet.reporting.pictures import display_range, grey, outline_path
from pcaunet.reporting.vocabulary import CHANNEL_TITLES
from pcaunet.scan import CHANNELS, PZ, Channel

ADC_WINDOW = (0.0, 2400.0)
"""Fixed, since ADC is quantitative: one grey means one value in every case."""
_MARGIN_MM = (14.0, 14.0, 9.0)
_SMALLEST_VIEW_MM = 80.0
_MOST_PIXELS, _LAYER_PIXELS = 224, 96
_JPEG_BLOCK = 8
_HEAT_LEVELS = 32
_HEAT_RGBA = np.array(
    [(60, 20, 140, 0), (130, 30, 150, 150), (220, 60, 90, 220), (250, 150, 30, 255), (250, 250, 130, 255)]
)
HEAT_GRADIENT = ", ".join(f"rgb({red} {green} {blue} / {alpha / 255:.2f})" for red, green, blue, alpha in _HEAT_RGBA)
_LAYER_TITLES = {"lesion_probability": "Lesion probability", "prior": "Prior", "uncertainty": "Uncertainty"}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    uri: str
    low: float
    high: float


@dataclass(frozen=True)
class Viewer:
    grid: Grid
    """Whole voxels of the canonical T2W, nearly square. It may reach outside the scan."""
    channels: list[Picture]
    layers: list[Picture]
    outlines: dict[str, list[str]]
    """For each class, an SVG path for each slice."""
    marks: list[dict[str, Any]]
    """Where to write each lesion's number, on each slice that it has."""
    lesion_slices: dict[int, int]
    """Where each lesion is largest."""
    first_slice: int
    positions_mm: list[float]
    """The z of each slice's centre."""

    @classmethod
    def of(cls, prediction: Prediction) -> "Viewer":
        lesions = prediction.detection.lesions if prediction.detection else None
        zones = prediction.zones
        found = {"pz": zones and zones.with_array(zones.array == PZ), "gland": prediction.gland, "lesion": lesions}
        grid = _view_grid(prediction, [mask for mask in found.values() if mask])
        masks = {name: mask.resampled(grid, "nearest").array for name, mask in found.items() if mask}
        marks = _marks(masks["lesion"]) if lesions else []
        lesion_slices = {mark["lesion"]: mark["slice"] for mark in sorted(marks, key=lambda mark: mark["area"])}
        maps = dict(prediction.maps)
        if "lesion" in prediction.probabilities:
            maps = {"lesion_probability": prediction.probabilities["lesion"], **maps}
        slices, rows, columns = grid.shape_zyx
        centres = grid.position_mm([(z, (rows - 1) / 2, (columns - 1) / 2) for z in range(slices)])
        images = prediction.scan.images
        return cls(
            grid=grid,
            channels=[_channel(name, images[name], grid) for name in CHANNELS if name in images],
            layers=[_layer(name, volume, grid) for name, volume in maps.items()],
            outlines={name: list(map(outline_path, mask)) for name, mask in masks.items()},
            marks=marks,
            lesion_slices=lesion_slices,
            first_slice=lesion_slices.get(1, slices // 2),
            positions_mm=centres[:, 2].round(1).tolist(),
        )


def _view_grid(prediction: Prediction, masks: list[Volume]) -> Grid:
    t2w = prediction.scan.t2w.grid.canonical()
    boxes = [box.canonical().widened(_MARGIN_MM) for mask in masks if (box := mask.box_grid())]
    around = t2w.covering(boxes if prediction.gland and boxes else [prediction.grid])
    side_mm = max(*around.extent_mm[:2], _SMALLEST_VIEW_MM)
    more_mm = np.maximum((side_mm - np.array(around.extent_mm[:2]) - around.spacing_mm[:2]) / 2, 0)
    return around.widened((*more_mm, 0))


def _strip(volume: Volume, grid: Grid, pixels: int, fill: float) -> Array:
    size_xyz = (pixels, pixels, grid.size_xyz[2])
    square = grid.centred(grid.centre_mm, size_xyz, np.divide(grid.extent_mm, size_xyz))
    return volume.resampled(square, fill=fill).array.reshape(-1, pixels)


def _channel(name: Channel, image: Volume, grid: Grid) -> Picture:
    # Coarse diffusion voxels are oversampled a little, or the browser's enlargement would blur them twice.
    wanted = grid.extent_mm[0] / min(image.grid.spacing_mm) * (1 if name == "t2w" else 1.5)
    pixels = _JPEG_BLOCK * int(np.ceil(min(wanted, _MOST_PIXELS) / _JPEG_BLOCK))
    strip = _strip(image, grid, pixels, np.nan)
    # A small bright lesion must not be clipped to the grey of the gland around it.
    percentiles = (0.5, 99.98 if name == "hbv" else 99.5)
    low, high = ADC_WINDOW if name == "adc" else display_range(strip[::3, ::3], percentiles)
    uri = picture_uri(Image.fromarray(grey(strip, low, high)), "jpeg", quality=80, optimize=True)
    return Picture(name, CHANNEL_TITLES[name], uri, low, high)


def _layer(name: str, volume: Volume, grid: Grid) -> Picture:
    """On a scale of 0 to 1, unless the map goes beyond that."""
    finite = volume.array[np.isfinite(volume.array)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if low > -1e-3 and high < 1 + 1e-3:
        low, high = 0.0, 1.0
    strip = _strip(volume.with_array(np.nan_to_num(volume.array, nan=low)), grid, _LAYER_PIXELS, low)
    picture = Image.fromarray(grey(strip, low, high) // (256 // _HEAT_LEVELS))
    steps = np.linspace(0, len(_HEAT_RGBA) - 1, _HEAT_LEVELS)
    palette = np.transpose([np.interp(steps, range(len(_HEAT_RGBA)), part) for part in _HEAT_RGBA.T])
    picture.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    title = _LAYER_TITLES.get(name) or name.replace("gradcam_", "Grad-CAM, ")
    return Picture(name, title, picture_uri(picture), low, high)


def _marks(lesions: Array) -> list[dict[str, Any]]:
    marks = []
    for z in np.flatnonzero(lesions.any((1, 2))).tolist():
        for number in np.unique(lesions[z][lesions[z] > 0]).tolist():
            rows, columns = np.nonzero(lesions[z] == number)
            marks.append({"lesion": number, "slice": z, "area": len(rows), "x": columns.mean(), "y": rows.max()})
    return marks

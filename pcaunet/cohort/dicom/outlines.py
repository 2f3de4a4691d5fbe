"""The structures of a SEG or RTSTRUCT file, as masks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset

from pcaunet.cohort.dicom.frames import Frame
from pcaunet.cohort.dicom.pixels import stored_values
from pcaunet.cohort.dicom.tags import DicomFile, Tags
from pcaunet.cohort.header import check_size
from pcaunet.geometry import Array, Grid, Volume

_ON_PLANE = 0.1
"""Of the slice spacing."""
_FINE_MM = 0.25
"""The pixel size for contours whose plane is not the scan's."""


@dataclass(frozen=True)
class Outline:
    names: tuple[str, ...]
    """Its label first, then what else describes it."""
    draw: Callable[[], Volume | None]
    """Gives a Boolean mask in the planes that it was drawn in, or None if it is empty."""


def segments(file: DicomFile, grid: Grid | None) -> list[Outline]:
    dataset, path, all_tags = file.dataset, file.path, file.frames()
    frames = [frame for index, tags in enumerate(all_tags) if (frame := Frame.read(tags, path, index))]
    if len(frames) < len(all_tags):
        raise ValueError("its frames have no position in the patient")
    stored, plane = stored_values(file), frames[0].plane
    heights_mm = np.array([frame.position_mm for frame in frames]) @ plane.axes[:, 2]
    stated = [all_tags[0].number("SpacingBetweenSlices"), _step_along(grid, plane.axes[:, 2])]
    step_mm = _step_mm(heights_mm, [*stated, all_tags[0].number("SliceThickness")])
    places = np.rint((heights_mm - heights_mm.min()) / step_mm).astype(int)
    own_grid = plane.grid(frames[heights_mm.argmin()].position_mm, places.max() + 1, step_mm)
    check_size(own_grid.size_xyz, path)
    lowest = dataset.get("MaximumFractionalValue", 1) / 2

    def draw(number: int) -> Volume | None:
        mask = np.zeros(own_grid.shape_zyx, bool)
        for tags, place, values in zip(all_tags, places, stored, strict=True):
            if dataset.get("SegmentationType") == "LABELMAP":
                mask[place] |= values == number
            elif tags.number("ReferencedSegmentNumber") == number:
                mask[place] |= values >= lowest
        return Volume(mask, own_grid) if mask.any() else None

    outlines = []
    for item in dataset.SegmentSequence:
        meanings = [code.get("CodeMeaning") for code in item.get("SegmentedPropertyTypeCodeSequence") or ()]
        names = (item.get("SegmentLabel"), item.get("SegmentDescription"), *meanings)
        if item.SegmentNumber:
            outlines.append(Outline(tuple(filter(None, names)), partial(draw, item.SegmentNumber)))
    return outlines


def regions(file: DicomFile, grid: Grid | None) -> list[Outline]:
    dataset, path = file.dataset, file.path
    contours = {item.ReferencedROINumber: item.get("ContourSequence") for item in dataset.get("ROIContourSequence", ())}
    return [
        Outline((item.get("ROIName") or "",), partial(_filled, contours.get(item.ROINumber) or (), path, grid))
        for item in dataset.StructureSetROISequence
    ]


def _filled(contours: Sequence[Dataset], path: Path, scan: Grid | None) -> Volume | None:
    """A voxel is inside if its centre is in an odd number of contours, or on one. So nested contours are holes."""
    from skimage.measure import grid_points_in_poly

    closed = [contour for contour in contours if contour.ContourGeometricType.startswith("CLOSED")]
    polygons = [np.reshape(Tags.of(contour).numbers("ContourData"), (-1, 3)) for contour in closed]
    if not (polygons := [polygon for polygon in polygons if polygon.size]):
        return None
    grid = _drawing_grid(polygons, scan)
    check_size(grid.size_xyz, path)
    inside, on_edge = np.zeros((2, *grid.shape_zyx), bool)
    for polygon in polygons:
        index = grid.index_zyx(polygon)
        place = round(index[:, 0].mean())
        # Rounding puts a contour that runs through voxel centres back on them.
        where = grid_points_in_poly(grid.shape_zyx[1:], index[:, 1:].round(2), binarize=False)
        inside[place] ^= where == 1
        on_edge[place] |= where > 1
    return Volume(inside | on_edge, grid)


def _drawing_grid(polygons: Sequence[Array], scan: Grid | None) -> Grid:
    """A box around the contours: of the scan's grid if they lie in its slices, else of one made for their planes."""
    points = np.concatenate(polygons)
    centred = np.concatenate([polygon - polygon.mean(0) for polygon in polygons])
    axes = np.linalg.eigh(centred.T @ centred)[1][:, ::-1]
    grid = Grid((1, 1, 1), (_FINE_MM, _FINE_MM, 1.0), direction=tuple(axes.ravel()))
    usual_step_mm = _step_along(scan, axes[:, 2])
    for order in ([0, 1, 2], [2, 0, 1], [1, 2, 0]) if scan else ():
        turned = Grid.from_affine((1, 1, 1), scan.affine[:, [*order, 3]]) if scan else grid
        if all(np.ptp(turned.index_zyx(polygon)[:, 0]) < _ON_PLANE for polygon in polygons):
            grid, usual_step_mm = turned, turned.spacing_mm[2]
            break
    normal = grid.axes[:, 2]
    heights_mm = np.array([(polygon.mean(0) - grid.origin_mm) @ normal for polygon in polygons])
    affine = grid.affine.copy()
    affine[:3, 2] = normal * _step_mm(heights_mm, [usual_step_mm])
    affine[:3, 3] += normal * heights_mm.min()
    grid = Grid.from_affine((1, 1, 1), affine)
    index = np.rint(grid.index_zyx(points)).astype(int)
    return grid.cropped(np.transpose([index.min(0), index.max(0) + 1]).tolist())


def _step_along(grid: Grid | None, normal: Array) -> float | None:
    return grid.spacing_mm[int(np.abs(normal @ grid.axes).argmax())] if grid else None


def _step_mm(heights_mm: Array, guesses: Iterable[float | None]) -> float:
    """The spacing of planes of which the empty ones are left out: the first guess that fits them, else their own."""
    gaps_mm = np.diff(np.sort(heights_mm))
    gaps_mm = gaps_mm[gaps_mm > 0.05]
    for step_mm in map(abs, filter(None, guesses)):
        steps = gaps_mm / step_mm
        # Three or more planes of which none are neighbours were drawn on thicker slices.
        if np.all(np.abs(steps - np.maximum(np.rint(steps), 1)) < _ON_PLANE) and (steps.size < 2 or steps.min() < 1.5):
            return step_mm
    return float(gaps_mm.sum() / np.rint(gaps_mm / gaps_mm.min()).sum()) if gaps_mm.size else 1.0

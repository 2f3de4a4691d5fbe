"""Voxels and their place in the patient.

Positions are LPS millimetres. Vectors are in x, y, z order; arrays and boxes are in z, y, x order.
This module is the one place where the order changes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Size = tuple[int, int, int]
Vector = tuple[float, float, float]
Box = Sequence[Sequence[int]]
"""[start, stop) along z, y and x, as acvl-utils has it."""

SAME_GRID_TOLERANCE_MM = 0.02
_PARALLEL_TOLERANCE_VOXELS = 0.01


def as_vector(values: ArrayLike) -> Vector:
    x, y, z = np.asarray(values, float).tolist()
    return x, y, z


def as_size(values: ArrayLike) -> Size:
    x, y, z = np.asarray(values, int).tolist()
    return x, y, z


@dataclass(frozen=True)
class Grid:
    size_xyz: Size
    spacing_mm: Vector
    origin_mm: Vector = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
    """Row-major, as in ITK: each column is the unit vector of one voxel axis."""

    @classmethod
    def from_affine(cls, size_xyz: ArrayLike, affine: Array) -> "Grid":
        spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
        direction = tuple((affine[:3, :3] / spacing_mm).ravel().tolist())
        return cls(as_size(size_xyz), as_vector(spacing_mm), as_vector(affine[:3, 3]), direction)

    @property
    def shape_zyx(self) -> Size:
        return self.size_xyz[::-1]

    @property
    def axes(self) -> Array:
        return np.reshape(self.direction, (3, 3))

    @cached_property
    def affine(self) -> Array:
        """Takes an x, y, z index to its position."""
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = self.axes * self.spacing_mm, self.origin_mm
        return affine

    @cached_property
    def _to_index(self) -> Array:
        return np.linalg.inv(self.affine[:3, :3])

    @property
    def voxel_ml(self) -> float:
        return float(np.prod(self.spacing_mm)) / 1000

    @property
    def extent_mm(self) -> Vector:
        return as_vector(np.multiply(self.size_xyz, self.spacing_mm))

    @property
    def centre_mm(self) -> Vector:
        return as_vector(self.position_mm((np.array(self.shape_zyx) - 1) / 2))

    @property
    def corners_mm(self) -> Array:
        """The eight outer corners, at voxel edges."""
        return self.position_mm(list(product(*[(-0.5, length - 0.5) for length in self.shape_zyx])))

    def position_mm(self, index_zyx: ArrayLike) -> Array:
        return np.asarray(index_zyx, float)[..., ::-1] @ self.affine[:3, :3].T + self.origin_mm

    def index_zyx(self, position_mm: ArrayLike) -> Array:
        return (np.subtract(position_mm, self.origin_mm) @ self._to_index.T)[..., ::-1]

    def matches(self, other: "Grid") -> bool:
        """Whether both put every voxel in the same place, allowing for rounding in headers."""
        return self.size_xyz == other.size_xyz and np.allclose(
            self.corners_mm, other.corners_mm, rtol=0, atol=SAME_GRID_TOLERANCE_MM
        )

    def cropped(self, box: Box) -> "Grid":
        """The grid of a box, which may reach outside."""
        start, stop = np.transpose(box)
        return replace(self, size_xyz=as_size((stop - start)[::-1]), origin_mm=as_vector(self.position_mm(start)))

    def box_over(self, other: "Grid") -> Box:
        """The smallest box of this grid that covers the other's part of it. It is empty where they lie apart."""
        corners = self.index_zyx(other.corners_mm) + 0.5
        start = np.floor(corners.min(0) + _PARALLEL_TOLERANCE_VOXELS)
        stop = np.ceil(corners.max(0) - _PARALLEL_TOLERANCE_VOXELS)
        return np.clip([start, stop], 0, self.shape_zyx).astype(int).T.tolist()

    def covering(self, others: Iterable["Grid"]) -> "Grid":
        """The smallest part of this grid that covers them all."""
        boxes = np.array([self.box_over(other) for other in others])
        return self.cropped(np.transpose([boxes[..., 0].min(0), boxes[..., 1].max(0)]).tolist())

    def centred(self, centre_mm: ArrayLike, size_xyz: ArrayLike, spacing_mm: ArrayLike) -> "Grid":
        """A grid with these axes around a position."""
        half_mm = (np.asarray(size_xyz) - 1) / 2 * np.asarray(spacing_mm)
        origin_mm = np.asarray(centre_mm) - self.axes @ half_mm
        return Grid(as_size(size_xyz), as_vector(spacing_mm), as_vector(origin_mm), self.direction)

    def widened(self, margin_mm: ArrayLike) -> "Grid":
        """With at least this much more on every side."""
        voxels = np.ceil(np.divide(margin_mm, self.spacing_mm))[::-1].astype(int)
        return self.cropped(np.transpose([-voxels, voxels + self.shape_zyx]).tolist())

    def with_spacing(self, spacing_mm: Vector) -> "Grid":
        """The same field of view at another resolution."""
        size_xyz = np.maximum(np.rint(np.divide(self.extent_mm, spacing_mm) + 1e-3), 1)
        return self.centred(self.centre_mm, size_xyz, spacing_mm)

    def moved(self, rigid: Array) -> "Grid":
        """The grid after a 4×4 rigid motion of the patient."""
        return Grid.from_affine(self.size_xyz, rigid @ self.affine)

    def _turn_towards(self, axes: Array) -> tuple[list[int], Array]:
        """For each of the axes, the nearest of this grid's, and whether that runs against it."""
        cosines = axes.T @ self.axes
        order = list(max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum()))
        return order, cosines[range(3), order] < 0

    def _turned(self, order: list[int], backwards: Array) -> "Grid":
        size_xyz = np.take(self.size_xyz, order)
        axes = self.axes[:, order] * np.where(backwards, -1, 1)
        turned = replace(self, direction=tuple(axes.ravel().tolist()))
        return turned.centred(self.centre_mm, size_xyz, np.take(self.spacing_mm, order))

    def canonical(self) -> "Grid":
        """The same voxels with the axes nearest to left, posterior and superior. Oblique planes stay oblique."""
        return self._turned(*self._turn_towards(np.eye(3)))


@dataclass(frozen=True, eq=False)
class Volume:
    array: Array
    grid: Grid

    def __post_init__(self) -> None:
        if self.array.shape != self.grid.shape_zyx:
            raise ValueError(f"an array of shape {self.array.shape} does not fit a grid of {self.grid.shape_zyx}")

    @classmethod
    def from_sitk(cls, image: sitk.Image) -> "Volume":
        grid = Grid(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())
        return cls(sitk.GetArrayFromImage(image), grid)

    def to_sitk(self) -> sitk.Image:
        storable = {"bool": np.uint8, "float16": np.float32}.get(self.array.dtype.name, self.array.dtype)
        image = sitk.GetImageFromArray(self.array.astype(storable, copy=False), isVector=False)
        image.SetSpacing(self.grid.spacing_mm)
        image.SetOrigin(self.grid.origin_mm)
        image.SetDirection(self.grid.direction)
        return image

    def with_array(self, array: Array) -> "Volume":
        return Volume(array, self.grid)

    @property
    def volume_ml(self) -> float:
        """Of the voxels that are not zero."""
        return int(np.count_nonzero(self.array)) * self.grid.voxel_ml

    def bounding_box(self) -> Box | None:
        """Around the voxels that are not zero. acvl-utils' would import torch, and give an empty mask a box."""
        plane = np.asarray(self.array.any(0))
        used = [np.flatnonzero(along) for along in (self.array.any((1, 2)), plane.any(1), plane.any(0))]
        return [[int(indices[0]), int(indices[-1]) + 1] for indices in used] if used[0].size else None

    def box_grid(self) -> Grid | None:
        box = self.bounding_box()
        return self.grid.cropped(box) if box else None

    def cropped(self, box: Box) -> "Volume":
        """A view of a box that lies inside."""
        return Volume(self.array[tuple(slice(*ends) for ends in box)], self.grid.cropped(box))

    def turned_towards(self, axes: Array) -> "Volume":
        """A view of the same voxels, with the axes permuted and flipped to lie nearest to the given ones."""
        order, backwards = self.grid._turn_towards(axes)
        array_xyz = np.flip(self.array.T.transpose(order), tuple(np.flatnonzero(backwards)))
        return Volume(array_xyz.T, self.grid._turned(order, backwards))

    def canonical(self) -> "Volume":
        return self.turned_towards(np.eye(3))

    def resampled(self, grid: Grid, method: Literal["linear", "nearest"] = "linear", fill: float = 0.0) -> "Volume":
        """Placed on another grid by physical position, with `fill` outside this one's field of view.

        "linear" gives float32 and averages when it shrinks, so fine noise does not alias. "nearest" keeps the type.
        """
        source = self.turned_towards(grid.axes)
        if method == "linear":
            source = source.cropped(_padded(source.grid.box_over(grid), source.grid, grid))
            source = source.with_array(source.array.astype(np.float32, copy=source.grid.matches(grid)))
        if source.array.size == 0:
            return Volume(np.full(grid.shape_zyx, fill, source.array.dtype), grid)
        if source.grid.matches(grid):
            return Volume(np.ascontiguousarray(source.array), grid)
        to_source = np.linalg.inv(source.grid.affine) @ grid.affine
        steps = np.diag(to_source)[:3]
        drift = np.abs(to_source[:3, :3] - np.diag(steps)) @ grid.size_xyz
        if drift.max() > _PARALLEL_TOLERANCE_VOXELS:
            return Volume(_resample_oblique(source, grid, method, fill), grid)
        positions = [to_source[axis, 3] + steps[axis] * np.arange(grid.size_xyz[axis]) for axis in (2, 1, 0)]
        return Volume(_resample_parallel(source.array, positions, steps[::-1], method, fill), grid)


def _padded(box: Box, source: Grid, target: Grid) -> Box:
    """Widened by the reach of the interpolation kernel."""
    reach = np.ceil(np.divide(target.spacing_mm, source.spacing_mm))[::-1].astype(int)
    start, stop = np.transpose(box)
    return np.clip([start - reach, stop + reach], 0, source.shape_zyx).T.tolist()


def _resample_parallel(array: Array, positions: list[Array], steps: Array, method: str, fill: float) -> Array:
    """One axis at a time: a matrix product each, several times faster than a general resampler."""
    # Only the target's box within the source is computed: a gland's crop is a small part of its scan.
    covered = tuple(
        slice(*np.searchsorted(at, (-0.5 - 1e-6, length - 0.5 + 1e-6)))
        for at, length in zip(positions, array.shape, strict=True)
    )
    for axis in np.argsort(-steps):
        at, length = positions[axis][covered[axis]], array.shape[axis]
        if method == "nearest":
            array = array.take(np.floor(at + 0.5 + 1e-6).astype(int), axis, mode="clip")
            continue
        # A box of the target's width, slid over the source's voxels; at or below their width this is linear.
        width = max(steps[axis], 1.0)
        distance = np.abs(np.arange(length) - np.clip(at, 0, length - 1)[:, None])
        weights = np.clip((width + 1) / 2 - distance, 0, 1)
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        array = array @ weights.T if axis == 2 else (weights @ array.swapaxes(axis, 1)).swapaxes(axis, 1)
    if array.shape == (shape := tuple(map(len, positions))):
        return array
    placed = np.full(shape, fill, array.dtype) if fill else np.zeros(shape, array.dtype)
    placed[covered] = array
    return placed


def _resample_oblique(source: Volume, grid: Grid, method: str, fill: float) -> Array:
    if method == "linear" and np.any(np.divide(grid.spacing_mm, source.grid.spacing_mm) > 1.5):
        source = source.resampled(
            source.grid.with_spacing(as_vector(np.maximum(grid.spacing_mm, source.grid.spacing_mm)))
        )
    interpolator = sitk.sitkLinear if method == "linear" else sitk.sitkNearestNeighbor
    placed = sitk.Resample(
        source.to_sitk(), grid.size_xyz, sitk.Transform(), interpolator,
        grid.origin_mm, grid.spacing_mm, grid.direction, float(fill),
    )  # fmt: skip
    return sitk.GetArrayFromImage(placed).astype(source.array.dtype, copy=False)

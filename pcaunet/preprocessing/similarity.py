"""How well the diffusion images fit the T2W around the gland, and the motion that would make them fit best.

Their contrasts differ, but their tissue borders are the same. So they are compared by the direction of their edges,
whatever the sign (normalised gradient fields). That measure is a sum of correlations: one FFT tries every shift,
and no local optimum can trap the search.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy import fft, ndimage

from pcaunet.geometry import Array, Grid, Volume

REACH_MM = 14.0
"""Of the search, along each axis."""
_PIXEL_MM, _THINNEST_SLICE_MM = 2.0, 2.5
_MARGIN_MM = 12.0
_LARGEST_HALF_EXTENT_MM = 60.0
_TAPER = 0.25
_SMOOTHING_PIXELS = 0.5
_LEAST_OVERLAP = 0.3
_STRIDE = 1.5
"""A plain Gauss-Newton step goes about half the way."""
_PAIRS = list(combinations_with_replacement(range(3), 2))


@dataclass(frozen=True)
class Match:
    shift_mm: Array
    """To add to the diffusion images' positions."""
    score: float
    """The correlation of edges after that shift."""
    score_unmoved: float


class GlandView:
    """The T2W's edges in an ellipsoid around the gland. Bladder and rectum change between series, so it is tight."""

    def __init__(self, t2w: Volume, around: Grid) -> None:
        axes = t2w.grid.canonical()
        spacing_mm = np.array([_PIXEL_MM, _PIXEL_MM, max(axes.spacing_mm[2], _THINNEST_SLICE_MM)])
        half_mm = np.minimum(np.divide(around.canonical().extent_mm, 2) + _MARGIN_MM, _LARGEST_HALF_EXTENT_MM)
        size_xyz = 2 * np.ceil(half_mm / spacing_mm) + 1
        self.grid = axes.centred(_nearest_voxel_mm(t2w.grid, around.centre_mm), size_xyz, spacing_mm)
        steps = np.indices(self.grid.shape_zyx, np.float32)[::-1].reshape(3, -1).T - (size_xyz - 1) / 2
        self._offsets_mm = (steps * spacing_mm).astype(np.float32)
        edges, known = _edges([t2w], self.grid)
        radius = np.linalg.norm(self._offsets_mm / half_mm, axis=1).reshape(known.shape)
        self._weight = (np.clip((1 - radius) / _TAPER, 0, 1) * known).astype(np.float32)
        self._edges = _centred(edges, self._weight)

    def match(self, images: Sequence[Volume]) -> Match:
        reach_zyx = np.ceil(REACH_MM / np.array(self.grid.spacing_mm[::-1])).astype(int)
        # On the diffusion's own voxels, so that interpolation blurs it alike wherever it lies.
        centre_mm = _nearest_voxel_mm(images[0].grid, self.grid.centre_mm)
        wide = self.grid.centred(centre_mm, self.grid.size_xyz + 2 * reach_zyx[::-1], self.grid.spacing_mm)
        edges, known = _edges(images, wide)
        edges = _centred(edges, known)
        shape = [fft.next_fast_len(length, real=True) for length in wide.shape_zyx]

        def correlate(ours: Array, theirs: Array) -> Array:
            spectrum = (fft.rfftn(ours, shape).conj() * fft.rfftn(theirs, shape)).sum(0)
            return fft.irfftn(spectrum, shape)[tuple(slice(2 * reach + 1) for reach in reach_zyx)]

        our_energy = self._weight * np.square(self._edges).sum(0, keepdims=True)
        shared = correlate(our_energy, known[None])
        energy = shared * correlate(self._weight[None], np.square(edges).sum(0, keepdims=True))
        scores = correlate(self._weight * self._edges, edges) / np.sqrt(np.maximum(energy, 1e-3))
        scores[shared <= _LEAST_OVERLAP * shared.max()] = 0
        places = wide.centred(centre_mm, scores.shape[::-1], wide.spacing_mm)
        peak_zyx, score = _peak(scores)
        unmoved = ndimage.map_coordinates(scores, places.index_zyx([self.grid.centre_mm]).T, mode="nearest")
        return Match(self.grid.centre_mm - places.position_mm(peak_zyx), score, float(unmoved[0]))

    def correction(self, images: Sequence[Volume], score: float) -> tuple[Array, Array]:
        """One Gauss-Newton step from a match of that score: a rotation vector about this view's centre, and a shift."""
        edges, known = _edges(images, self.grid)
        weight = self._weight * ndimage.minimum_filter(known * (self._weight > 0), 3)
        used = np.flatnonzero(weight)
        ours, theirs = (self._response(field, used) for field in (self._edges, edges))
        weights = weight.ravel()[used]
        our_edges, their_edges = (field.reshape(len(field), -1)[:, used] * weights for field in (self._edges, edges))
        slope = (np.tensordot(ours, their_edges) - np.tensordot(theirs, our_edges)) / 2
        # Only the share of the edges that both images show curves the score.
        shown = score * np.linalg.norm(their_edges) / max(float(np.linalg.norm(our_edges)), 1e-6)
        step = _STRIDE * np.linalg.lstsq(shown * np.tensordot(ours * weights, ours, ((1, 2), (1, 2))), slope)[0]
        return np.linalg.det(self.grid.axes) * self.grid.axes @ step[:3], self.grid.axes @ step[3:]

    def _response(self, field: Array, used: Array) -> Array:
        """The field's derivative by three turns and three shifts: motion, component, voxel."""
        slopes = np.gradient(field, *self.grid.spacing_mm, axis=(3, 2, 1))
        dx, dy, dz = (slope.reshape(len(field), -1)[:, used] for slope in slopes)
        x, y, z = self._offsets_mm[used].T
        return np.stack([y * dz - z * dy, z * dx - x * dz, x * dy - y * dx, dx, dy, dz])


def _nearest_voxel_mm(grid: Grid, position_mm: Sequence[float]) -> Array:
    grid = grid.canonical()
    return grid.position_mm(np.floor(grid.index_zyx(position_mm) + 0.51))


def _edges(images: Sequence[Volume], grid: Grid) -> tuple[Array, Array]:
    """The outer product of each voxel's edge direction, summed over the images, and where all of them have data."""
    total, known = np.zeros((len(_PAIRS), *grid.shape_zyx), np.float32), np.ones(grid.shape_zyx, np.float32)
    for image in images:
        array = ndimage.gaussian_filter(
            image.resampled(grid, fill=np.nan).array, _SMOOTHING_PIXELS, axes=(1, 2), radius=1
        )
        gradient = np.stack(np.gradient(array, *grid.spacing_mm[::-1]))
        strength = np.sqrt(np.square(gradient).sum(0))
        inside = np.isfinite(strength)
        known *= inside
        if strength[inside].any():
            # Edges weaker than the mean count for less; they are mostly noise.
            direction = np.where(inside, gradient / np.hypot(strength, strength[inside].mean()), 0)
            for component, (first, second) in zip(total, _PAIRS, strict=True):
                component += direction[first] * direction[second] * np.float32(1 if first == second else np.sqrt(2))
    return total * known, known


def _centred(field: Array, weight: Array) -> Array:
    mean = (field * weight).sum((1, 2, 3), keepdims=True) / max(float(weight.sum()), 1e-6)
    return (field - mean) * (weight > 0)


def _peak(scores: Array) -> tuple[Array, float]:
    """Between the voxels, on a cubic spline."""
    spline = ndimage.spline_filter(scores, mode="mirror")
    peak = np.array(np.unravel_index(scores.argmax(), scores.shape), float)
    for step in (0.2, 0.04, 0.01):
        trials = peak[:, None] + step * (np.indices((7, 7, 7)).reshape(3, -1) - 3)
        values = ndimage.map_coordinates(spline, trials, prefilter=False, mode="mirror")
        peak = trials[:, values.argmax()]
    return peak, float(values.max())

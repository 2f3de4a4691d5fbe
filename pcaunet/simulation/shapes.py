"""Random shapes and textures on a grid. Offsets run along the grid's own axes."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import ndimage

from pcaunet.geometry import Array, Grid, Volume

Window = tuple[slice, ...]
Offsets = tuple[Array, Array, Array]
"""x, y and z in mm, shaped to broadcast to a z, y, x array."""


def offsets_mm(grid: Grid, from_zyx: Array) -> Offsets:
    z, y, x = (
        ((index - start) * step).astype(np.float32)
        for index, start, step in zip(
            np.indices(grid.shape_zyx, sparse=True), from_zyx, grid.spacing_mm[::-1], strict=True
        )
    )
    return x, y, z


def texture(rng: Generator, grid: Grid, scale_mm: float) -> Array:
    """Smooth noise of unit variance. It is spread from a coarse lattice, which is far quicker than blurring."""
    spreads = []
    for length, step_mm in zip(grid.shape_zyx, grid.spacing_mm[::-1], strict=True):
        at = np.arange(length) * min(step_mm / scale_mm, 1) + 1 + rng.random()
        distance = np.abs(at[:, None] - np.arange(at[-1] + 2))
        # Cut off, since subnormal numbers make a matrix product crawl.
        weights = np.exp(-1.2 * distance**2) * (distance < 3)
        spreads.append((weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32))
    along_z, along_y, along_x = spreads
    lattice = rng.standard_normal([spread.shape[1] for spread in spreads], np.float32)
    return along_y @ (np.tensordot(along_z, lattice, 1) @ along_x.T)


def blurred(array: Array, grid: Grid, sigma_mm: float) -> Array:
    return ndimage.gaussian_filter(array, sigma_mm / np.array(grid.spacing_mm[::-1]), output=np.float32, truncate=2.5)


def window_around(grid: Grid, ends_zyx: ArrayLike, margin_mm: float) -> Window:
    """From a start to a stop, widened as far as the grid allows."""
    margin = np.ceil(margin_mm / np.array(grid.spacing_mm[::-1]))
    start, stop = np.clip(np.add(ends_zyx, [-margin, margin]), 0, grid.shape_zyx).astype(int).tolist()
    return tuple(map(slice, start, stop))


def grid_of(window: Window, grid: Grid) -> Grid:
    return grid.cropped([(part.start, part.stop) for part in window])


def extent_zyx(mask: Array) -> Array:
    """The start and stop of a mask that is not empty. Several times quicker than a general bounding box."""
    occupied = [np.flatnonzero(mask.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
    return np.transpose([(indices[0], indices[-1] + 1) for indices in occupied])


def random_voxel(rng: Generator, mask: Array) -> Array:
    return np.array(np.unravel_index(rng.choice(np.flatnonzero(mask)), mask.shape))


def blob(rng: Generator, host: Volume, volume_ml: float, *, stretch: float = 1.5, roughness: float = 0.2) -> Array:
    """One connected patch of about this volume, around a uniformly drawn voxel of `host`. It mostly keeps to `host`."""
    radius_mm = float(np.cbrt(volume_ml * 1000 * 3 / (4 * np.pi)))
    centre = random_voxel(rng, host.array)
    window = window_around(host.grid, [centre, centre + 1], 1.5 * radius_mm * stretch)
    grid = grid_of(window, host.grid)
    x, y, z = offsets_mm(grid, centre - [part.start for part in window])
    angle, length = rng.uniform(0, np.pi), rng.uniform(1, stretch)
    cosine, sine = float(np.cos(angle)), float(np.sin(angle))
    distance = np.sqrt(((cosine * x + sine * y) / length) ** 2 + ((cosine * y - sine * x) * length**0.5) ** 2 + z**2)
    cost = distance / radius_mm + roughness * texture(rng, grid, radius_mm) + 0.7 * ~host.array[window]
    count = int(np.clip(round(volume_ml / grid.voxel_ml), 1, cost.size))
    parts, _ = ndimage.label(cost <= np.partition(cost.ravel(), count - 1)[count - 1])
    patch = np.zeros(host.grid.shape_zyx, bool)
    patch[window] = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    return patch


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))

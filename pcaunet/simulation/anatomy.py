"""A made-up gland with its zones and lesions, on the grid of a made-up T2W."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.scan import PZ, TZ, Labels
from pcaunet.simulation.shapes import blob, grid_of, log_uniform, offsets_mm, texture, window_around

LESION_ML = (0.5, 4.0)
SHARE_OF_LESIONS_IN_PZ = 0.75


def random_grid(rng: Generator, small: bool) -> Grid:
    """Axial, tilted as a radiographer would tilt it, somewhere near the scanner's centre."""
    tilt = Rotation.from_euler("xyz", rng.uniform((-15, -3, -3), (5, 3, 3)), degrees=True).as_matrix()
    axes = Grid((1, 1, 1), (1.0, 1.0, 1.0), direction=tuple(tilt.ravel().tolist()))
    if small:
        return axes.centred(rng.normal(0, 15, 3), (40, 40, 16), (2.0, 2.0, 4.0))
    pixel_mm, slice_mm = rng.choice([0.7, 0.75, 0.8]), rng.choice([3.0, 3.0, 3.6])
    spacing_mm = np.array([pixel_mm, pixel_mm, slice_mm])
    return axes.centred(rng.normal(0, 15, 3), np.rint((130, 130, 72) / spacing_mm), spacing_mm)


def random_anatomy(rng: Generator, grid: Grid, positive: bool) -> Labels:
    gland_ml = float(np.clip(rng.lognormal(np.log(45), 0.35), 22, 100))
    proportions = np.array([1.17, 0.92, 0.98]) * rng.lognormal(0, 0.07, 3)
    half_extent_mm = np.array(grid.extent_mm) / 2
    radii_mm = proportions * np.cbrt(gland_ml * 1000 * 3 / (4 * np.pi) / proportions.prod())
    radii_mm = np.minimum(radii_mm, 0.8 * half_extent_mm)
    room_mm = np.minimum(half_extent_mm - 1.2 * radii_mm, (8, 12, 6))
    centre = (np.array(grid.shape_zyx) - 1) / 2 + (rng.uniform(-room_mm, room_mm) / grid.spacing_mm)[::-1]
    reach = (radii_mm / grid.spacing_mm)[::-1]
    window = window_around(grid, [centre - 1.3 * reach, centre + 1.3 * reach], 3)
    near = grid_of(window, grid)

    zones, lesion = np.zeros((2, *grid.shape_zyx), np.uint8)
    zones[window] = _zones(rng, near, centre - [part.start for part in window], radii_mm, gland_ml)
    for _ in range(positive * rng.choice([1, 2], p=[0.8, 0.2])):
        zone = PZ if rng.random() < SHARE_OF_LESIONS_IN_PZ else TZ
        host = Volume((zones[window] == zone) & (lesion[window] == 0), near)
        lesion[window] |= blob(rng, host, log_uniform(rng, *LESION_ML)) & (zones[window] > 0)
    return Labels(
        gland=Volume((zones > 0).astype(np.uint8), grid),
        zones=Volume(zones, grid),
        lesion=Volume(lesion, grid),
        lesion_values=(1,) if positive else (),
    )


def _zones(rng: Generator, grid: Grid, centre_zyx: Array, radii_mm: Array, gland_ml: float) -> Array:
    """A chestnut: narrow at the apex, broad behind, grooved by the rectum. The TZ takes more of a larger gland."""
    x, y, z = (offset / float(radius) for offset, radius in zip(offsets_mm(grid, centre_zyx), radii_mm, strict=True))
    y = y - rng.uniform(-0.1, 0.2) * z
    x = x / (1 + 0.14 * z.clip(-1, 1)) / (1 + 0.18 * y.clip(-1, 1))
    groove = rng.uniform(0.1, 0.3) * np.exp(-((x / 0.35) ** 2)) * y.clip(0)
    gland = x**2 + y**2 + z**2 + groove + 0.06 * texture(rng, grid, 16) < 1
    size = float(np.interp(gland_ml, (22, 100), (0.74, 0.9)))
    inner = (x / size) ** 2 + ((y + 1 - size) / (size + 0.02)) ** 2 + ((z - 0.25) / (size + 0.25)) ** 2
    return gland * np.where((inner + 0.08 * texture(rng, grid, 10) < 1) | (y + 0.4 * x**2 < -0.35), TZ, PZ)

"""What each tissue gives to the scanner, and the pelvis around a gland."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pcaunet.geometry import Array, Volume
from pcaunet.simulation.shapes import extent_zyx, offsets_mm, texture


class Tissue(NamedTuple):
    t2w: float
    """Signal, relative to a bright PZ."""
    adc: float
    """In 1e-6 mm²/s."""
    b0: float
    """Fat-suppressed diffusion signal at b = 0, relative to a bright PZ."""


FAT = Tissue(0.78, 1250, 0.2)
MUSCLE = Tissue(0.19, 1350, 0.24)
MARROW = Tissue(0.62, 500, 0.07)
CORTEX = Tissue(0.06, 500, 0.02)
FLUID = Tissue(1.25, 2800, 1.5)
WALL = Tissue(0.28, 1400, 0.45)
STOOL = Tissue(0.4, 1200, 0.25)
GAS = Tissue(0.02, 500, 0.0)
VEIN = Tissue(0.5, 1900, 0.6)
VESICLE = Tissue(1.0, 1900, 1.1)
PERIPHERAL = Tissue(0.92, 1700, 1.05)
TRANSITION = Tissue(0.55, 1350, 0.8)
_PELVIS = (FAT, MUSCLE, MARROW, CORTEX, FLUID, WALL, STOOL, GAS, VEIN, VESICLE)


def paint_pelvis(rng: Generator, gland: Volume) -> Array:
    """The three fields of Tissue as maps, with organs placed by the gland's extent. The grid must be canonical."""
    grid = gland.grid
    start, stop = extent_zyx(gland.array)
    high, deep, wide = ((stop - start) * grid.spacing_mm[::-1] / 2).tolist()
    x, y, z = offsets_mm(grid, (start + stop - 1) / 2)
    x, y = x + 1.3 * texture(rng, grid, 22), y + 1.3 * texture(rng, grid, 22)
    side, grain, clumps = np.abs(x), texture(rng, grid, 1.6), texture(rng, grid, 4)
    kinds = np.zeros(grid.shape_zyx, np.uint8)

    def put(tissue: Tissue, where: Array) -> None:
        np.putmask(kinds, where, _PELVIS.index(tissue))

    def ellipsoid(across: Array, centre_mm: tuple[float | Array, ...], radii_mm: tuple[float | Array, ...]) -> Array:
        """Squared distance, which is 1 on the surface."""
        parts = zip((across, y, z), centre_mm, radii_mm, strict=True)
        sideways, backwards, upwards = (((offset - centre) / radius) ** 2 for offset, centre, radius in parts)
        return sideways + backwards + upwards

    def bone(distance: Array) -> None:
        put(CORTEX, distance < 1)
        put(MARROW, distance < 0.72)

    put(VEIN, (grain + 0.5 * clumps) > 2.6 - 2.4 * (ellipsoid(x, (0, -3, 0), (wide + 7, deep + 7, high + 6)) < 1))
    wall_mm = max(wide + 19, rng.uniform(42, 48))
    fibres = np.sin(0.8 * (y + 0.5 * side) + 0.4 * clumps) + 0.15 * clumps < 1.05
    put(MUSCLE, (ellipsoid(side, (55, deep + 62 - 0.4 * (side - 45), 0), (46, 27, 200)) < 1) & fibres)  # gluteus
    put(MUSCLE, (ellipsoid(side, (58, -deep - 20, -25), (36, 32, 65)) < 1) & fibres)  # adductors
    put(MUSCLE, ellipsoid(side, (wall_mm + 0.22 * y, 4, -5), (11, 40, 60)) < 1)  # obturator internus
    sling = ellipsoid(x, (0, 8, 0), (wide + 8 + 0.3 * z.clip(-30, 30), deep + 31, 1e3))
    put(MUSCLE, np.abs(sling - 1) < 0.17 - 0.005 * z + 0.006 * y.clip(None, 0))  # levator ani, a funnel
    bone(ellipsoid(side, (wall_mm + 19, 24, 0), (11, 19, 90)))  # ischium
    bone(ellipsoid(side, (18, -deep - 21 + 0.4 * (side - 18), -4), (19, 9, 34)))  # pubis
    vesicles = ellipsoid(side, (15, 0.6 * deep + 0.2 * side, high + 7), (15, 7, 11)) < 1
    put(WALL, vesicles)
    put(VESICLE, vesicles & (grain > -0.4))
    filling = rng.uniform(0.8, 1.3)
    bladder = ellipsoid(x, (0, -0.6 * deep, high + 19 * filling), (30 * filling, 25 * filling, 26 * filling))
    put(WALL, bladder < 1)
    put(FLUID, bladder < 0.78)
    rectum_mm = rng.uniform(10, 16) * (1 + z.clip(-30, 20) / 90)
    rectum = ellipsoid(x, (rng.normal(0, 1.5), deep + rectum_mm, 0), (1.15 * rectum_mm, rectum_mm, 1e3))
    put(WALL, rectum < 1)
    put(STOOL, rectum + 0.08 * clumps < 0.55)
    put(GAS, rectum + 0.2 * clumps < rng.uniform(-0.1, 0.45))
    put(WALL, ellipsoid(x, (0, 0, -high - 8), (8, 8, 16)) < 1)  # urethral sphincter

    table = np.transpose(_PELVIS) * rng.lognormal(0, 0.06, (3, len(_PELVIS)))
    maps = table.astype(np.float32).take(kinds, axis=1)
    maps *= 1 + (0.07 * grain + 0.04 * clumps) * (kinds != _PELVIS.index(FLUID))
    return maps

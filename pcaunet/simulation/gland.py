"""The inside of the gland: zones, nodules, cancer, and the benign findings that are mistaken for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from pcaunet.geometry import Array, Volume
from pcaunet.scan import PZ, TZ
from pcaunet.simulation.shapes import (
    blob,
    blurred,
    extent_zyx,
    grid_of,
    log_uniform,
    offsets_mm,
    random_voxel,
    texture,
    window_around,
)
from pcaunet.simulation.tissue import FLUID, PERIPHERAL, TRANSITION, WALL, Tissue


class Mimic(NamedTuple):
    tissue: Tissue
    per_gland: float
    """The mean count."""
    share_in_pz: float
    """Within its zone a mimic falls anywhere with equal chance, so that its place favours no prior."""
    volume_ml: tuple[float, float]
    stretch: float = 1.5
    roughness: float = 0.2
    capsule: bool = False


@dataclass(frozen=True, kw_only=True)
class Difficulty:
    cancer: Tissue
    mimics: dict[str, Mimic]
    spread: float
    """The standard deviation of the log of each property, from one finding to the next."""
    mottle: float
    """The same within a tissue."""
    edge_mm: float
    """How far a finding fades into its surroundings."""
    diffusion_noise: float
    """Relative to a bright PZ at b = 0."""
    motion_mm: float
    """The standard deviation of the patient's shift between T2W and diffusion, along each axis."""


EASY = Difficulty(
    cancer=Tissue(0.32, 720, 0.85),
    mimics={
        "stromal nodule": Mimic(Tissue(0.42, 1130, 0.65), 0.8, 0.0, (0.2, 1.2), 1.15, 0.04, capsule=True),
        "prostatitis": Mimic(Tissue(0.56, 1300, 0.8), 0.7, 1.0, (0.3, 1.5), 2.2, 0.3),
        "fibrosis": Mimic(Tissue(0.25, 1050, 0.35), 0.4, 0.4, (0.1, 0.5), 2.2),
    },
    spread=0.06, mottle=0.06, edge_mm=0.7, diffusion_noise=0.014, motion_mm=0.3,
)  # fmt: skip

# Each mimic has cancer's ADC, or nearly. What gives it away is in the comment.
HARD = Difficulty(
    cancer=Tissue(0.38, 830, 0.8),
    mimics={
        "stromal nodule": Mimic(Tissue(0.4, 930, 0.76), 0.9, 0.0, (0.2, 2.5), 1.15, 0.04, capsule=True),  # shape
        "prostatitis": Mimic(Tissue(0.5, 1080, 0.8), 0.9, 1.0, (0.3, 3.0), 2.2, 0.35),  # milder in all three
        "fibrosis": Mimic(Tissue(0.28, 920, 0.45), 0.5, 0.4, (0.2, 1.5), 2.2),  # dark at high b
        "haemorrhage": Mimic(Tissue(0.68, 930, 0.9), 0.3, 0.7, (0.2, 1.5)),  # bright on T2W
        "granuloma": Mimic(Tissue(0.41, 900, 0.8), 0.3, 0.7, (0.2, 2.5)),  # next to nothing
    },
    spread=0.14, mottle=0.1, edge_mm=1.1, diffusion_noise=0.024, motion_mm=0.8,
)  # fmt: skip


def paint_gland(rng: Generator, maps: Array, zones: Volume, lesion: Array, difficulty: Difficulty) -> None:
    """Into the maps of the pelvis, in place. Cancer is painted last, so that nothing hides it."""
    window = window_around(zones.grid, extent_zyx(zones.array | lesion), 4)
    grid = grid_of(window, zones.grid)
    maps, zone, lesion = maps[:, *window], zones.array[window], lesion[window]
    gland, transition = zone > 0, zone == TZ
    grain, clumps = texture(rng, grid, 1.5), texture(rng, grid, 5)
    mottle = np.exp(difficulty.mottle * np.stack([1.2 * grain + clumps, 0.4 * grain + 0.8 * clumps, 0.6 * clumps]))

    def blend(tissue: Tissue, spread: float, mask: Array, edge_mm: float, strength: float = 1.0) -> None:
        if mask.any():
            part = window_around(grid, extent_zyx(mask), 2.5 * edge_mm)
            values = (tissue * rng.lognormal(0, spread, 3)).astype(np.float32).reshape(3, 1, 1, 1) * mottle[:, *part]
            maps[:, *part] += strength * blurred(mask[part], grid, edge_mm) * (values - maps[:, *part])

    blend(WALL, 0.05, _rim(gland), 0.5)
    blend(PERIPHERAL, 0.6 * difficulty.spread, gland, 0.3)
    blend(WALL, 0.05, _rim(transition) & gland, 0.6, 0.9)
    blend(TRANSITION, 0.5 * difficulty.spread, transition, 0.4)
    maps[0] *= 1 + 0.13 * grain.clip(-3, 3) * transition
    if transition.any():
        for _ in range(min(round(transition.sum() * grid.voxel_ml / 3), 14)):
            x, y, z = offsets_mm(grid, random_voxel(rng, transition))
            distance = (x**2 + y**2 + z**2) / rng.uniform(3.5, 8) ** 2
            blend(WALL, 0.05, (distance < 1.35) & transition, 0.3, 0.6)
            blend(Tissue(0.75, 1520, 0.92), 0.13, (distance < 1) & transition, 0.3)
    x, y, z = offsets_mm(grid, np.array(ndimage.center_of_mass(gland)))
    front_mm = float(y[0, gland.any((0, 2))].min())
    blend(Tissue(0.22, 1150, 0.4), 0.08, ((x / 11) ** 2 + ((y - front_mm) / 6) ** 2 + (z / 25) ** 2 < 1) & gland, 0.9)
    blend(FLUID, 0.05, (x**2 + (y + 1 + 0.25 * z.clip(0)) ** 2 < 3) & gland, 0.6, 0.6)  # urethra

    for mimic in difficulty.mimics.values():
        for _ in range(rng.poisson(mimic.per_gland)):
            host = (zone == (PZ if rng.random() < mimic.share_in_pz else TZ)) & (lesion == 0)
            if host.any():
                volume_ml = log_uniform(rng, *mimic.volume_ml)
                patch = blob(rng, Volume(host, grid), volume_ml, stretch=mimic.stretch, roughness=mimic.roughness)
                if mimic.capsule:
                    blend(Tissue(0.16, 1150, 0.5), 0.1, _rim(patch) & gland, 0.4, rng.uniform(0.5, 1))
                blend(mimic.tissue, difficulty.spread, patch & gland, 0.4 if mimic.capsule else difficulty.edge_mm)
    foci, count = ndimage.label(lesion, np.ones((3, 3, 3)))
    for focus in range(1, count + 1):
        blend(difficulty.cancer, difficulty.spread, foci == focus, difficulty.edge_mm)


def _rim(mask: Array) -> Array:
    """The mask, one pixel wider within each slice."""
    return ndimage.maximum_filter(mask, (1, 3, 3))

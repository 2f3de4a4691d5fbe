"""From anatomy to a bi-parametric scan."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.preprocessing.diffusion import fit_decay
from pcaunet.scan import Labels, Scan
from pcaunet.simulation.gland import EASY, Difficulty, paint_gland
from pcaunet.simulation.shapes import texture
from pcaunet.simulation.tissue import paint_pelvis

B_VALUES = (50, 400, 800)
HIGH_B = 1400
_T2W_NOISE = 0.035
_PADDING_VOXELS = 6


def paint(case_id: str, labels: Labels, rng: Generator, difficulty: Difficulty = EASY) -> Scan:
    """A scan of this anatomy, with its T2W on the labels' grid. The gland is the union of the zones."""
    if labels.zones is None or labels.lesion is None or not labels.zones.array.any():
        raise ValueError(f"case {case_id}: painting needs zones that are not empty, and a lesion mask")
    zones = labels.zones.canonical()
    grid = zones.grid
    maps = paint_pelvis(rng, zones)
    paint_gland(rng, maps, zones, labels.lesion.canonical().array, difficulty)
    t2w, adc, b0 = maps
    bias = np.exp(0.09 * texture(rng, grid, 60))

    if grid.spacing_mm[0] < 1:
        t2w = ndimage.gaussian_filter(t2w, 0.6, axes=(1, 2), radius=1)
    t2w = _rician(rng, t2w * bias, _T2W_NOISE * rng.uniform(0.7, 1.3)) * rng.uniform(300, 800)

    diffusion_grid = _diffusion_grid(rng, grid)
    shift_mm = rng.normal(0, difficulty.motion_mm, 3)
    noise, gain = difficulty.diffusion_noise * rng.uniform(0.75, 1.25), rng.uniform(200, 500)
    weighted = []
    for b_value in B_VALUES:
        signal = _acquired(Volume(b0 * bias * np.exp(-1e-6 * b_value * adc), grid), diffusion_grid, shift_mm)
        weighted.append(Volume(_rician(rng, signal, noise) * gain, diffusion_grid))
    decay = fit_decay(weighted, B_VALUES)
    # Whole numbers, as scanners store them.
    t2w, adc, hbv = (
        image.with_array(np.rint(image.array, dtype=np.float32))
        for image in (Volume(t2w, grid).resampled(labels.zones.grid, "nearest"), decay.adc, decay.at(HIGH_B))
    )
    return Scan(case_id=case_id, images={"t2w": t2w, "adc": adc, "hbv": hbv}, high_b=HIGH_B)


def _rician(rng: Generator, signal: Array, sigma: float) -> Array:
    real, imaginary = sigma * rng.standard_normal((2, *signal.shape), np.float32)
    return np.sqrt((signal + real) ** 2 + imaginary**2)


def _diffusion_grid(rng: Generator, t2w: Grid) -> Grid:
    """Coarser than the T2W, and a little tilted against it."""
    pixel_mm = max(rng.uniform(1.7, 2.1), 1.3 * t2w.spacing_mm[0])
    spacing_mm = np.array([pixel_mm, pixel_mm, max(t2w.spacing_mm[2], rng.choice([3.0, 3.6]))])
    tilt = Rotation.from_rotvec(rng.uniform(-2, 2, 3), degrees=True).as_matrix()
    axes = Grid((1, 1, 1), (1.0, 1.0, 1.0), direction=tuple((t2w.axes @ tilt).ravel().tolist()))
    return axes.centred(t2w.centre_mm + rng.uniform(-1, 1, 3), np.ceil(t2w.extent_mm / spacing_mm), spacing_mm)


def _acquired(signal: Volume, grid: Grid, shift_mm: Array) -> Array:
    """Averaged into the coarser voxels. The patient does not end where the T2W does, so its edges are continued."""
    pixel_mm = max(0.7 * grid.spacing_mm[0], signal.grid.spacing_mm[0])
    coarse = signal.resampled(signal.grid.with_spacing((pixel_mm, pixel_mm, signal.grid.spacing_mm[2])))
    array = np.pad(coarse.array, _PADDING_VOXELS, "edge")
    moved = coarse.grid.centred(shift_mm + coarse.grid.centre_mm, array.shape[::-1], coarse.grid.spacing_mm)
    return Volume(array, moved).resampled(grid).array

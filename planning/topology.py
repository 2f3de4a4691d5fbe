"""A network's strides and kernels, from the spacing and the patch."""

from collections.abc import Sequence

import numpy as np

from pcaunet.geometry import Size, Vector, as_size


def derive_strides(spacing_mm: Vector, patch_size: Size, finest_mm: float, smallest: int) -> tuple[Size, ...]:
    """Halves the finest axes until voxels are near cubes, then all of them, while `smallest` voxels remain.

    An axis finer than `finest_mm` is halved on the way in, so that no level works at the full resolution.
    """
    spacing, size = np.array(spacing_mm), np.array(patch_size)
    halve = (spacing < finest_mm) & (size % 4 == 0) & (size >= 4 * smallest)
    strides: list[Size] = []
    while not strides or halve.any():
        strides.append(as_size(1 + halve))
        spacing, size = spacing * (1 + halve), size // (1 + halve)
        possible = (size % 2 == 0) & (size >= 2 * smallest)
        halve = possible & (spacing < 1.6 * spacing.min(initial=np.inf, where=possible))
        # Once only one axis is left, another level adds little but depth.
        halve &= possible.sum() > 1
    return tuple(strides)


def derive_kernels(spacing_mm: Vector, strides: Sequence[Size], flat_first: bool) -> tuple[Size, ...]:
    """A kernel leaves out an axis whose voxels are about twice as long, or more, as the finest."""
    spacings = np.cumprod(strides, axis=0) * spacing_mm
    kernels = [as_size(np.where(spacing > 1.8 * spacing.min(), 1, 3)) for spacing in spacings]
    return ((3, 3, 1) if flat_first else kernels[0], *kernels[1:])

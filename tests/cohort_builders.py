"""Small scans and masks, written by ITK and nibabel rather than by the code under test."""

from itertools import permutations, product

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from pcaunet.geometry import Grid, Volume

GRID = Grid((20, 18, 8), (0.5, 0.6, 3.0), (-5.0, 7.0, 11.0))
RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
AXIS_ORDERS = [np.eye(3)[:, order] * signs for order in permutations(range(3)) for signs in product((1, -1), repeat=3)]


def oriented(grid, axes):
    return Grid(grid.size_xyz, grid.spacing_mm, grid.origin_mm, tuple(np.ravel(axes).tolist()))


def tilt(*degrees_xyz):
    """Rounded, because ITK's own SVD fails on angles such as 1e-160."""
    return Rotation.from_euler("xyz", np.round(degrees_xyz, 6), degrees=True).as_matrix()


def triples(values):
    return st.tuples(values, values, values)


@st.composite
def grids(draw):
    axes = tilt(*draw(triples(st.floats(-42, 42)))) @ draw(st.sampled_from(AXIS_ORDERS))
    grid = Grid(
        draw(triples(st.integers(2, 12))), draw(triples(st.floats(0.2, 5))), draw(triples(st.floats(-300, 300)))
    )
    return oriented(grid, axes)


def noise(grid=GRID, seed=0):
    return Volume(np.random.default_rng(seed).integers(1, 1000, grid.shape_zyx).astype(np.int16), grid)


def block(value=1, grid=GRID, dtype=np.uint8):
    array = np.zeros(grid.shape_zyx, dtype)
    array[2:6, 4:14, 5:15] = value
    return Volume(array, grid)


def zones(front=2, back=1):
    mask = block(front)
    mask.array[2:6, 10:14, 5:15] = back
    return mask


def save(volume, path, compressed=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(volume.to_sitk(), path, useCompression=compressed)
    return path


def save_nifti(path, array_zyx, qform=None, sform=None, kind=nib.Nifti1Image, **fields):
    """The forms are in LPS."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = kind(array_zyx.T, None, dtype=array_zyx.dtype)
    if qform is not None:
        image.set_qform(RAS @ qform, 1)
    if sform is not None:
        image.header.set_sform(RAS @ sform, 1)
        if qform is None:
            image.header["pixdim"][1:4] = np.linalg.norm(sform[:3, :3], axis=0)
    for name, value in fields.items():
        image.header[name] = value
    nib.save(kind(array_zyx.T, None, image.header), path)
    return path


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def listed(cases):
    """For each case, the name of each of its files."""
    return {
        case.case_id: {role: source.path.name for role, source in {**case.images, **case.labels}.items()}
        for case in cases
    }

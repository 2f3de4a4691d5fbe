"""Reading and writing image files. Whatever is wrong with a file comes out as a CaseError that names it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from isal.igzip_lib import IsalError

from pcaunet.cohort import itk_files, nifti
from pcaunet.cohort.case import Source, is_dicom
from pcaunet.cohort.header import COPY_AGAIN, Header
from pcaunet.errors import CaseError
from pcaunet.files import atomic
from pcaunet.geometry import Array, Grid, Volume

REPAIR_HEADER = "Left and right are in doubt: correct the header, or convert the scan from DICOM again."
_EXTREME_RANGES = 10
"""A voxel this many times the image's range beyond that range is an artefact, not tissue next to a coil."""
_SAMPLE_VOXELS = 50_000
_NEIGHBOURS = np.array([(0, 0, -1), (0, 0, 1), (0, -1, 0), (0, 1, 0)])


def read_grid(source: Source) -> Grid:
    """From the header alone, except for DICOM."""
    return read_image(source)[0].grid if is_dicom(source.path) else _scan_header(source).grid


def read_image(source: Source) -> tuple[Volume, tuple[str, ...]]:
    """Finite float32 in the file's own axis order, and warnings."""
    if is_dicom(source.path) and not source.problem:
        from pcaunet.cohort.dicom.find import find_series
        from pcaunet.cohort.dicom.pixels import read_stack

        with _own_errors(source.path):
            stored, warnings = read_stack(find_series(source.path))
    else:
        header = _scan_header(source)
        stored, warnings = Volume(read_volume(source, header), header.grid), header.warnings
    volume, repairs = cleaned(stored, source.path)
    return volume, (*warnings, *repairs)


def read_dwi(sources: Sequence[Source]) -> tuple[list[tuple[float, Volume]], tuple[str, ...]]:
    """Each volume with its b-value in s/mm², in the files' order and with any repeats, and warnings."""
    found: list[tuple[float, Volume]] = []
    warnings: list[str] = []
    for source in sources:
        header = _scan_header(source)
        b_values = read_b_values(source, header.volumes)
        with _own_errors(source.path):
            voxels = header.read_voxels()
        warnings += header.warnings
        for b_value, array in zip(b_values, voxels, strict=True):
            volume, repairs = cleaned(Volume(array, header.grid), source.path)
            found.append((b_value, volume))
            warnings += repairs
    return found, tuple(dict.fromkeys(warnings))


def write_image(volume: Volume, path: Path, description: str = "") -> None:
    """As .nii.gz or .nii, in the array's own type."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise ValueError(f"{path.name} is not the name of a NIfTI file")
    with atomic(path) as partial:
        nifti.write(volume, partial, zipped=path.suffix.lower() == ".gz", description=description)


def read_header(source: Source) -> Header:
    """The format is told from the content, since files get renamed."""
    path = source.path
    if source.problem:
        raise CaseError(*source.problem, path)
    with _own_errors(path):
        with path.open("rb") as file:
            start = file.read(512)
        if not start:
            raise CaseError("the file is empty", COPY_AGAIN, path)
        if start.startswith(b"version https://git-lfs"):
            raise CaseError("the file is a Git LFS pointer, not the image", "Run git lfs pull.", path)
        if start.startswith(b"NRRD"):
            return itk_files.read_nrrd_header(path)
        if re.search(rb"(?m)^\s*(ObjectType|NDims)\s*=", start):
            return itk_files.read_meta_header(path)
        return nifti.read_header(path, zipped=start.startswith(nifti.GZIP_MAGIC))


def read_volume(source: Source, header: Header) -> Array:
    """The source's one volume, as stored."""
    if source.component is None and header.volumes > 1:
        raise CaseError(
            f"the file holds {header.volumes} volumes where one is needed",
            "Split it into one file each; diffusion images at several b-values go under dwi, with a .bval file.",
            source.path,
        )
    if (component := source.component or 0) >= header.volumes:
        cause = f"channel {component} is needed, but the file holds {header.volumes}"
        raise CaseError(cause, "Correct dataset.json, or export the file with every channel.", source.path)
    with _own_errors(source.path):
        return header.read_voxels()[component]


@contextmanager
def _own_errors(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (FileNotFoundError, NotADirectoryError):
        raise CaseError("the file does not exist", "Correct the path, or restore the file.", path) from None
    except PermissionError:
        raise CaseError("the file may not be read", "Give yourself permission to read it.", path) from None
    except MemoryError:
        raise CaseError("the image does not fit in memory", "Crop it, or free some memory.", path) from None
    except EOFError:
        raise CaseError("the file is truncated: its compressed data end early", COPY_AGAIN, path) from None
    except (OSError, RuntimeError, ValueError, TypeError, OverflowError, IsalError) as error:  # type: ignore[misc]
        said = str(error).strip().rpartition("\n")[2].replace(str(path), path.name)
        detail = said.encode(errors="replace").decode()[:200]
        raise CaseError(f"the file is damaged or truncated: {detail}", COPY_AGAIN, path) from None


def _scan_header(source: Source) -> Header:
    header = read_header(source)
    if min(header.grid.size_xyz) < 2:
        raise CaseError("the image is a single slice", "Give the whole 3D scan.", source.path)
    if header.doubt:
        raise CaseError(header.doubt, REPAIR_HEADER, source.path)
    return header


def read_b_values(source: Source, volumes: int) -> list[float]:
    if source.b_value is not None:
        return [source.b_value] * volumes
    remedy = f"List the b-value of each of its {volumes} volumes in {source.bval_path.name}, beside it."
    try:
        b_values = [float(word) for word in re.findall(r"[^\s,;]+", source.bval_path.read_text("utf-8-sig"))]
    except OSError:
        raise CaseError("the diffusion images have no b-values", remedy, source.path) from None
    except ValueError:
        b_values = []
    if not b_values or not all(0 <= b_value < 1e5 for b_value in b_values):
        raise CaseError("this is not a list of b-values in s/mm²", remedy, source.bval_path)
    if len(b_values) != volumes:
        raise CaseError(f"there are {len(b_values)} b-values for {volumes} volumes", remedy, source.bval_path)
    return b_values


def cleaned(stored: Volume, path: Path) -> tuple[Volume, tuple[str, ...]]:
    """As float32, with NaN and extreme voxels filled in. A blank image is refused."""
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.require(stored.array, np.float32, ["C", "W"])
    lowest, highest = _extreme_bounds(array)
    low, high = stored.array.min(), stored.array.max()
    warnings = []
    if not (lowest <= low and high <= highest):
        missing = int(np.count_nonzero(~np.isfinite(array)))
        bad = ~((array >= lowest) & (array <= highest))
        if bad.all():
            raise CaseError("the image is blank: no voxel holds a number", "Export the scan again.", path)
        counts = {"were NaN or infinite": missing, "had extreme values": int(np.count_nonzero(bad)) - missing}
        warnings = [f"{count} voxels {fault} and were filled in" for fault, count in counts.items() if count]
        _fill(array, bad)
        low, high = array.min(), array.max()
    if low == high:
        raise CaseError(f"the image is blank: every voxel is {low:g}", "Export the scan again.", path)
    return stored.with_array(array), tuple(warnings)


def _extreme_bounds(array: Array) -> tuple[float, float]:
    widest = float(np.finfo(np.float32).max)
    # Random voxels, because a stride can fall in step with the rows and see only the image's edge.
    sample = array.ravel()
    if sample.size > _SAMPLE_VOXELS:
        sample = sample[np.random.default_rng(0).integers(sample.size, size=_SAMPLE_VOXELS)]
    sample = np.sort(sample[np.isfinite(sample)])
    if not sample.size:
        return -widest, widest
    low, high = float(sample[sample.size // 1000]), float(sample[-1 - sample.size // 1000])
    reach = _EXTREME_RANGES * (high - low) or np.inf
    return max(low - reach, -widest), min(high + reach, widest)


def _fill(array: Array, bad: Array) -> None:
    """Small holes close from their rims. Large ones are background that a tool masked out: they go dark."""
    darkest = array[~bad].min()
    array[bad] = np.nan
    holes = np.argwhere(bad)
    for _ in range(3 if len(holes) < bad.size / 100 else 0):
        around = array[tuple(np.clip(holes[:, None] + _NEIGHBOURS, 0, np.subtract(array.shape, 1)).T)]
        reached = ~np.isnan(around).all(0)
        array[tuple(holes[reached].T)] = np.nanmean(around[:, reached], 0, float)
        holes = holes[~reached]
    array[tuple(holes.T)] = darkest

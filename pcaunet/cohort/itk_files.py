"""MetaImage and NRRD files, whose headers ITK reads."""

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from pcaunet.cohort.case import data_files
from pcaunet.cohort.header import Header, check_size, checked_grid, truncated
from pcaunet.errors import CaseError
from pcaunet.geometry import Array

_COMPRESSED = re.compile(rb"(?im)^(CompressedData *= *true|encoding: *gz)")
_BIG_ENDIAN = re.compile(rb"(?im)^(\w+ByteOrderMSB *= *true|endian: *big)")
_SKIPS_BYTES = re.compile(rb"(?im)^(HeaderSize *=|(byte|line) ?skip:) *-?[1-9]")
_ZLIB_OR_GZIP = 47


def read_header(path: Path, *, nrrd: bool) -> Header:
    if missing := [file for file in data_files(path) if not file.is_file()]:
        raise CaseError(f"the header's data file {missing[0].name} is missing", "Copy it beside the header.", path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    rank, components = reader.GetDimension(), reader.GetNumberOfComponents()
    size = [*reader.GetSize(), 1, 1][: max(rank, 3)]
    check_size([*size, components] if components > 1 else size, path)
    axes = min(rank, 3)
    affine = np.eye(4)
    affine[:axes, :axes] = (np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing())[:axes, :axes]
    affine[:axes, 3] = reader.GetOrigin()[:axes]
    grid = checked_grid(size[:3], affine, path)

    def read_voxels() -> Array:
        voxels = _inflated(path, nrrd, reader.GetPixelID(), math.prod(size) * components)
        if voxels is None or (nrrd and components > 1):  # NRRD's components may lie along any axis
            voxels = sitk.GetArrayFromImage(reader.Execute())
        by_component = np.moveaxis(voxels.reshape(-1, *grid.shape_zyx, components), -1, 1)
        return by_component.reshape(-1, *grid.shape_zyx)

    return Header(grid=grid, volumes=math.prod(size[3:]) * components, read_voxels=read_voxels)


def _inflated(path: Path, nrrd: bool, pixel_id: int, count: int) -> Array | None:
    """ITK lets a damaged compressed stream pass, so it is inflated here. None leaves the other forms to ITK."""
    content = path.read_bytes()
    end = re.search(rb"\n\r?\n|\Z" if nrrd else rb"ElementDataFile.*\n?|\Z", content)
    start = end.end() if end else 0
    text = content[:start]
    if not _COMPRESSED.search(text) or _SKIPS_BYTES.search(text):
        return None
    detached = data_files(path)
    stream = detached[0].read_bytes() if detached else memoryview(content)[start:]
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], pixel_id)).dtype
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    inflated = inflater.decompress(stream, count * dtype.itemsize + 1)
    if len(inflated) > count * dtype.itemsize:
        raise ValueError("it holds more voxels than its header says")
    if not inflater.eof or len(inflated) < count * dtype.itemsize:
        raise truncated(path)
    return np.frombuffer(inflated, dtype.newbyteorder(">" if _BIG_ENDIAN.search(text) else "<"))

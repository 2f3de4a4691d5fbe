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

_META_FIELD = re.compile(rb"^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*\n", re.MULTILINE)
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
        voxels = None if nrrd else _meta_voxels(path, reader.GetPixelID(), math.prod(size) * components)
        if voxels is None:
            voxels = sitk.GetArrayFromImage(reader.Execute())
        by_component = np.moveaxis(voxels.reshape(-1, *grid.shape_zyx, components), -1, 1)
        return by_component.reshape(-1, *grid.shape_zyx)

    return Header(grid=grid, volumes=math.prod(size[3:]) * components, read_voxels=read_voxels)


def _meta_voxels(path: Path, pixel_id: int, count: int) -> Array | None:
    """ITK lets a damaged compressed stream pass, so it is inflated here. None leaves the other forms to ITK."""
    content, fields = path.read_bytes(), {}
    for found in _META_FIELD.finditer(content):
        fields[found[1]] = found[2].lower()
        if found[1] == b"ElementDataFile":
            break
    if fields.get(b"CompressedData") != b"true" or b"HeaderSize" in fields:
        return None
    stream = data_files(path)[0].read_bytes() if data_files(path) else memoryview(content)[found.end() :]
    big_endian = b"true" in (fields.get(b"BinaryDataByteOrderMSB"), fields.get(b"ElementByteOrderMSB"))
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], pixel_id)).dtype.newbyteorder(">" if big_endian else "<")
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    inflated = inflater.decompress(stream, count * dtype.itemsize + 1)
    if len(inflated) > count * dtype.itemsize:
        raise ValueError("it holds more voxels than its header says")
    if not inflater.eof or len(inflated) < count * dtype.itemsize:
        raise truncated(path)
    return np.frombuffer(inflated, dtype)

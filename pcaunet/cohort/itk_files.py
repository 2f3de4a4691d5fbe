"""MetaImage and NRRD files.

ITK lets a damaged compressed stream pass in both, and a damaged MetaImage header can crash the whole process in it.
So it reads only NRRD's header and uncompressed voxels; the tests hold the rest against it.
"""

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from pcaunet.cohort.case import data_files
from pcaunet.cohort.header import Header, check_size, checked_grid, truncated
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid

_LONGEST_HEADER_BYTES = 2**20
_META_TYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"}
_META_TYPES |= {f"U{name}": f"u{code[1]}" for name, code in _META_TYPES.items()} | {"FLOAT": "f4", "DOUBLE": "f8"}
_ZLIB_OR_GZIP = 47


def read_meta_header(path: Path) -> Header:
    text = _header_text(path, rb"(?m)^[ \t]*ElementDataFile[ \t]*=.*\n?")
    fields = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", text.decode("latin-1")))

    def numbers(names: str, default: list[float] | None = None) -> list[float]:
        given = next((fields[name].split() for name in names.split() if name in fields), default)
        if not given or (default and len(given) != len(default)):
            raise ValueError(f"its header lacks a proper {names.split()[0]}")
        return list(map(float, given))

    def is_set(name: str) -> bool:
        return fields.get(name, "").lower().startswith(("t", "1"))

    lengths = [int(length) for length in numbers("DimSize")]
    rank, code = (
        len(lengths),
        _META_TYPES.get(fields.get("ElementType", "").removeprefix("MET_").removesuffix("_ARRAY")),
    )
    if numbers("NDims") != [rank] or rank > 5 or code is None or ("BinaryData" in fields and not is_set("BinaryData")):
        raise ValueError("its header does not describe binary voxels")
    components, skipped = int(numbers("ElementNumberOfChannels", [1])[0]), int(numbers("HeaderSize", [0])[0])
    directions = np.reshape(
        numbers("TransformMatrix Rotation Orientation", np.eye(rank).ravel().tolist()), (rank, rank)
    )
    steps_mm = directions.T * numbers("ElementSpacing ElementSize", [1] * rank)
    grid = _grid(lengths, components, steps_mm, numbers("Offset Position Origin", [0] * rank), path)
    big_endian = is_set("BinaryDataByteOrderMSB") or is_set("ElementByteOrderMSB")
    dtype = np.dtype((">" if big_endian else "<") + code)

    def read_voxels() -> Array:
        length = math.prod(lengths) * components * dtype.itemsize
        data = _data(path, len(text), max(skipped, 0))
        if is_set("CompressedData"):
            data = _inflated(data, length, path)
        if len(data) < length:
            raise truncated(path)
        return _by_volume(np.frombuffer(data[-length:] if skipped < 0 else data[:length], dtype), grid, components)

    return Header(grid=grid, volumes=math.prod(lengths[3:]) * components, read_voxels=read_voxels)


def read_nrrd_header(path: Path) -> Header:
    text = _header_text(path, rb"\n\r?\n|\Z")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    lengths, components = list(reader.GetSize()), reader.GetNumberOfComponents()
    steps_mm = np.reshape(reader.GetDirection(), (len(lengths), -1)) * reader.GetSpacing()
    grid = _grid(lengths, components, steps_mm, list(reader.GetOrigin()), path)

    def read_voxels() -> Array:
        if re.search(rb"(?im)^encoding: *gz", text) and not re.search(rb"(?im)^(byte|line) ?skip: *-?[1-9]", text):
            dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
            data = _inflated(_data(path, len(text)), math.prod(lengths) * components * dtype.itemsize, path)
            if components == 1:  # otherwise they may lie along any axis, which ITK sorts out
                byte_order = ">" if re.search(rb"(?im)^endian: *big", text) else "<"
                return _by_volume(np.frombuffer(data, dtype.newbyteorder(byte_order)), grid, 1)
        return _by_volume(sitk.GetArrayFromImage(reader.Execute()), grid, components)

    return Header(grid=grid, volumes=math.prod(lengths[3:]) * components, read_voxels=read_voxels)


def _header_text(path: Path, last_line: bytes) -> bytes:
    if missing := [file for file in data_files(path) if not file.is_file()]:
        raise CaseError(f"the header's data file {missing[0].name!r} is missing", "Copy it beside the header.", path)
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEADER_BYTES)
    if not (end := re.search(last_line, start)):
        raise ValueError("its header has no end")
    return start[: end.end()]


def _grid(lengths: list[int], components: int, steps_mm: Array, origin_mm: list[float], path: Path) -> Grid:
    size, axes = [*lengths, 1, 1][: max(len(lengths), 3)], min(len(lengths), 3)
    check_size(size if components == 1 else [*size, components], path)
    affine = np.eye(4)
    affine[:axes, :axes], affine[:axes, 3] = steps_mm[:axes, :axes], origin_mm[:axes]
    return checked_grid(size[:3], affine, path)


def _data(path: Path, header_bytes: int, skipped_bytes: int = 0) -> memoryview:
    detached = data_files(path)
    return memoryview((detached or [path])[0].read_bytes())[skipped_bytes or (0 if detached else header_bytes) :]


def _inflated(stream: memoryview, length: int, path: Path) -> memoryview:
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    inflated = inflater.decompress(stream, length + 1)
    if len(inflated) > length:
        raise ValueError("it holds more voxels than its header says")
    if not inflater.eof or len(inflated) < length:
        raise truncated(path)
    return memoryview(inflated)


def _by_volume(voxels: Array, grid: Grid, components: int) -> Array:
    return np.moveaxis(voxels.reshape(-1, *grid.shape_zyx, components), -1, 1).reshape(-1, *grid.shape_zyx)

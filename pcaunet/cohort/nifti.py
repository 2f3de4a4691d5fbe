"""NIfTI-1 and NIfTI-2 files.

ITK reads a truncated file as zeros, refuses rounded axes and settles qform against sform in silence; nibabel imports
pydicom at start-up. So the few fields that matter are read here, and the tests hold them against both libraries.
"""

import math
from io import BufferedIOBase
from pathlib import Path
from typing import Literal

import numpy as np
from isal import igzip

from pcaunet.cohort.header import COPY_AGAIN, Header, check_size, checked_grid, truncated
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Volume

GZIP_MAGIC = b"\x1f\x8b"
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_SAME_DIRECTION = 0.01
"""In direction cosines. A quaternion in float32 is far coarser than its seven digits near a half turn."""
_SAME_ORIGIN_MM = 0.1
_LONGEST_EXTENSION_BYTES = 2**28
_CHUNK_BYTES = 2**18
"""gzip inflates into a buffer of its own, which at this size stays in the cache."""
_BYTE_ORDERS: tuple[Literal["<", ">"], ...] = ("<", ">")

_FIELDS = {  # type and offset in NIfTI-1, then in NIfTI-2
    "sizeof_hdr": (("i4", 0), ("i4", 0)),
    "magic": (("S3", 344), ("S3", 4)),
    "dim": (("8i2", 40), ("8i8", 16)),
    "datatype": (("i2", 70), ("i2", 12)),
    "bitpix": (("i2", 72), ("i2", 14)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl": (("2f4", 112), ("2f8", 176)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "descrip": (("S80", 148), ("S80", 240)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "quatern": (("3f4", 256), ("3f8", 352)),
    "qoffset": (("3f4", 268), ("3f8", 376)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
}
_NIFTI1, _NIFTI2 = (
    np.dtype({"names": list(_FIELDS), "formats": [kind for kind, _ in column], "offsets": [at for _, at in column]})
    for column in zip(*_FIELDS.values(), strict=True)
)
_VERSIONS = ((_NIFTI1, 348, b"n+1"), (_NIFTI2, 540, b"n+2"))


def read_header(path: Path, *, zipped: bool) -> Header:
    def opened() -> BufferedIOBase:
        return igzip.open(path, "rb") if zipped else path.open("rb")

    with opened() as file:
        fields, byte_order = _parse(file.read(540), path)
    rank, *lengths = fields["dim"].tolist()
    offset = float(fields["vox_offset"]) or fields["sizeof_hdr"] + 4
    if not (1 <= rank <= 7 and fields["sizeof_hdr"] <= offset <= _LONGEST_EXTENSION_BYTES):
        raise CaseError("the NIfTI header is damaged", COPY_AGAIN, path)
    size = [*lengths[:rank], 1, 1][: max(rank, 3)]
    check_size(size, path)
    if fields["datatype"] not in _TYPES:
        raise CaseError("the voxels are colours or complex numbers", "Give the magnitude image in grey values.", path)
    dtype = np.dtype(byte_order + _TYPES[fields["datatype"]])
    affine, doubt, warnings = _choose_form(fields)
    affine[:3] *= _MM_PER_UNIT.get(fields["xyzt_units"] & 7, 1.0)
    grid = checked_grid(size[:3], _RAS_TO_LPS @ affine, path)
    volumes = math.prod(size[3:])

    def read_voxels() -> Array:
        voxels = np.empty((volumes, *grid.shape_zyx), dtype)
        with opened() as file:
            file.seek(int(offset))
            content = voxels.reshape(-1).view(np.uint8).data
            for start in range(0, len(content), _CHUNK_BYTES):
                chunk = content[start : start + _CHUNK_BYTES]
                if file.readinto(chunk) < len(chunk):
                    raise truncated(path)
            file.read(1)  # gzip compares its checksum only at the end
        slope, intercept = np.nan_to_num(fields["scl"], posinf=0, neginf=0).astype(np.float32)
        return voxels if slope == 0 or (slope, intercept) == (1, 0) else voxels * slope + intercept

    return Header(grid=grid, volumes=volumes, read_voxels=read_voxels, doubt=doubt, warnings=warnings)


def _parse(start: bytes, path: Path) -> tuple[np.void, str]:
    for layout, length, magic in _VERSIONS:
        for byte_order in _BYTE_ORDERS:
            fields = np.frombuffer(start.ljust(540, b"\0"), layout.newbyteorder(byte_order), count=1)[0]
            if fields["sizeof_hdr"] == length and len(start) < length:
                raise truncated(path)
            if fields["sizeof_hdr"] == length and fields["magic"] == magic:
                return fields, byte_order
    raise CaseError("the file is not a NIfTI, MetaImage or NRRD image", "Convert it to one, or copy it again.", path)


def _choose_form(fields: np.void) -> tuple[Array, str | None, tuple[str, ...]]:
    """The affine in RAS, any doubt about it, and warnings."""
    spacing = np.abs(fields["pixdim"][1:4]).astype(float)
    if fields["dim"][0] < 3 and not spacing[2]:
        spacing[2] = 1.0
    qform, sform = np.eye(4), np.eye(4)
    qform[:3, :3] = _rotation(fields["quatern"].astype(float)) * spacing * (1, 1, -1 if fields["pixdim"][0] < 0 else 1)
    qform[:3, 3], sform[:3] = fields["qoffset"], fields["srow"]
    has_qform, has_sform = fields["qform_code"] > 0, fields["sform_code"] > 0
    if not has_sform:
        if has_qform:
            return qform, None, ()
        return np.diag([*spacing, 1.0]), "the header gives no orientation (its qform and sform codes are 0)", ()
    if not np.allclose(np.linalg.norm(sform[:3, :3], axis=0), spacing, rtol=0.01, atol=0):
        if has_qform and spacing.all():
            return qform, None, ("its sform disagrees with its voxel size, so the qform was used",)
        return sform, None, ("its voxel size disagrees with its sform; the sform was used",)
    if not has_qform:
        return sform, None, ()
    if not np.abs((sform - qform)[:3, :3] / spacing).max() < _SAME_DIRECTION:
        return sform, "the header's qform and sform differ in direction", ()
    if (apart_mm := np.linalg.norm((sform - qform)[:3, 3])) > _SAME_ORIGIN_MM:
        return sform, None, (f"its qform and sform lie {apart_mm:.1f} mm apart; the sform was used",)
    return sform, None, ()


def _rotation(bcd: Array) -> Array:
    rest = 1 - bcd @ bcd
    # As in the reference library: what is left of a half turn after rounding is noise.
    a, (b, c, d) = (math.sqrt(rest), bcd) if rest > 1e-7 else (0.0, bcd / np.linalg.norm(bcd))
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    return np.eye(3) + 2 * a * cross + 2 * cross @ cross


def _quaternion(rotation: Array) -> Array:
    """b, c and d, as the leading eigenvector of Bar-Itzhack's matrix, which is stable at every angle."""
    trace, skew = np.trace(rotation), rotation - rotation.T
    matrix = np.full((4, 4), trace)
    matrix[1:, 0] = matrix[0, 1:] = skew[2, 1], skew[0, 2], skew[1, 0]
    matrix[1:, 1:] = rotation + rotation.T - trace * np.eye(3)
    abcd = np.linalg.eigh(matrix)[1][:, -1]
    return abcd[1:] * (-1 if abcd[0] < 0 else 1)


def write(volume: Volume, path: Path, *, zipped: bool, description: str = "") -> None:
    storable = {"bool": "u1", "float16": "f4"}.get(volume.array.dtype.name, volume.array.dtype.str[1:])
    voxels = np.ascontiguousarray(volume.array, "<" + storable)
    grid = volume.grid
    affine = _RAS_TO_LPS @ grid.affine
    handedness = np.sign(np.linalg.det(grid.axes))
    block = bytearray(352)
    fields = np.frombuffer(block, _NIFTI1.newbyteorder("<"), count=1)
    values = {
        "sizeof_hdr": 348,
        "magic": b"n+1",
        "dim": (3, *grid.size_xyz, 1, 1, 1, 1),
        "datatype": next(code for code, name in _TYPES.items() if name == storable),
        "bitpix": 8 * voxels.itemsize,
        "pixdim": (handedness, *grid.spacing_mm, 0, 0, 0, 0),
        "vox_offset": len(block),
        "scl": (1, 0),
        "xyzt_units": 2,
        "descrip": description.encode()[:79],
        "qform_code": 1,
        "sform_code": 1,
        "quatern": _quaternion(affine[:3, :3] / grid.spacing_mm * (1, 1, handedness)),
        "qoffset": affine[:3, 3],
        "srow": affine[:3],
    }
    for name, value in values.items():
        fields[name] = value
    # An empty name and a fixed time keep the bytes the same from run to run, and the case's id out of them.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) if zipped else file as stream:
        stream.write(block)
        stream.write(voxels.reshape(-1).view(np.uint8).data)

"""NIfTI-1 and NIfTI-2 files.

ITK reads a truncated file as zeros, refuses rounded axes and settles qform against sform in silence. So nibabel parses
the header, and those three are decided here.
"""

import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header, data_type_codes
from nibabel.nifti2 import Nifti2Header
from nibabel.quaternions import quat2mat

from pcaunet.cohort.header import COPY_AGAIN, Header, check_size, checked_grid, truncated
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Volume

GZIP_MAGIC = b"\x1f\x8b"
_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_DTYPES: Any = data_type_codes.dtype
_REAL_TYPES = [code for code in data_type_codes.value_set() if _DTYPES[code].kind in "iuf"]
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_SAME_DIRECTION = 0.01
"""In direction cosines. A quaternion in float32 is far coarser than its seven digits near a half turn."""
_SAME_ORIGIN_MM = 0.1
_LONGEST_EXTENSION_BYTES = 2**28
_CHUNK_BYTES = 2**18
"""gzip inflates into a buffer of its own, which at this size stays in the cache."""


def read_header(path: Path, *, zipped: bool) -> Header:
    def opened() -> BufferedIOBase:
        return igzip.open(path, "rb") if zipped else path.open("rb")

    with opened() as file:
        fields = _parse(file.read(Nifti2Header.sizeof_hdr), path)
    rank, *lengths = fields["dim"].tolist()
    offset = float(fields["vox_offset"]) or fields["sizeof_hdr"] + 4
    if not (1 <= rank <= 7 and fields["sizeof_hdr"] <= offset <= _LONGEST_EXTENSION_BYTES):
        raise CaseError("the NIfTI header is damaged", COPY_AGAIN, path)
    size = [*lengths[:rank], 1, 1][: max(rank, 3)]
    check_size(size, path)
    if fields["datatype"] not in _REAL_TYPES:
        raise CaseError("the voxels are colours or complex numbers", "Give the magnitude image in grey values.", path)
    dtype = fields.get_data_dtype()
    affine, doubt, warnings = _choose_form(fields)
    affine[:3] *= _MM_PER_UNIT.get(int(fields["xyzt_units"]) & 7, 1.0)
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
        slope, intercept = np.nan_to_num([fields["scl_slope"], fields["scl_inter"]], posinf=0, neginf=0).astype(
            np.float32
        )
        return voxels if slope == 0 or (slope, intercept) == (1, 0) else voxels * slope + intercept

    return Header(grid=grid, volumes=volumes, read_voxels=read_voxels, doubt=doubt, warnings=warnings)


def _parse(start: bytes, path: Path) -> Nifti1Header:
    """Unchecked: nibabel's own checks would mend a header in silence."""
    for kind in (Nifti1Header, Nifti2Header):
        length = kind.sizeof_hdr
        if length in (int.from_bytes(start[:4], "little"), int.from_bytes(start[:4], "big")):
            if len(start) < length:
                raise truncated(path)
            if (fields := kind(start[:length], check=False))["magic"] == kind.single_magic:
                return fields
    raise CaseError("the file is not a NIfTI, MetaImage or NRRD image", "Convert it to one, or copy it again.", path)


def _choose_form(fields: Nifti1Header) -> tuple[Array, str | None, tuple[str, ...]]:
    """The affine in RAS, any doubt about it, and warnings."""
    spacing = np.abs(fields["pixdim"][1:4]).astype(float)
    if fields["dim"][0] < 3 and not spacing[2]:
        spacing[2] = 1.0
    qform, sform = np.eye(4), fields.get_sform()
    qform[:3, :3] = _rotation(fields) * spacing * (1, 1, -1 if fields["pixdim"][0] < 0 else 1)
    qform[:3, 3] = [fields[f"qoffset_{axis}"] for axis in "xyz"]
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


def _rotation(fields: Nifti1Header) -> Array:
    bcd = np.array([fields[f"quatern_{part}"] for part in "bcd"], float)
    # As in the reference library: what is left of a half turn after rounding is noise.
    rest = 1 - bcd @ bcd
    return quat2mat([math.sqrt(rest) if rest > 1e-7 else 0.0, *bcd])


def write(volume: Volume, path: Path, *, zipped: bool, description: str = "") -> None:
    storable = {"bool": "u1", "float16": "f4"}.get(volume.array.dtype.name, volume.array.dtype.str[1:])
    voxels = np.ascontiguousarray(volume.array, "<" + storable)
    header, affine = Nifti1Header(endianness="<"), _RAS_TO_LPS @ volume.grid.affine
    header.set_data_shape(volume.grid.size_xyz)
    header.set_data_dtype(voxels.dtype)
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    header["descrip"] = description.encode()[:79]
    # An empty name and a fixed time keep the bytes the same from run to run, and the case's id out of them.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) if zipped else file as stream:
        header.write_to(stream)
        stream.write(voxels.reshape(-1).view(np.uint8).data)

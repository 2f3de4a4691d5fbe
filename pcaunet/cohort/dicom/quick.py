"""The top-level elements of an ordinary little-endian DICOM file, up to its pixels.

Parsing headers is most of the time that an import takes, and pydicom needs several times as long, chiefly to build
sequences that we skip. Whatever is unusual or damaged is left to pydicom.
"""

import struct
from pathlib import Path

from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

Elements = dict[int, tuple[bytes, bytes]]
"""By tag: the value representation, which is empty where the file does not state it, and the value."""

PIXEL_DATA = 0x7FE00010
_TRANSFER_SYNTAX = 0x00020010
_ITEM_GROUP, _ITEM = 0xFFFE, 0xE000
_UNDEFINED = 0xFFFFFFFF
_CHUNK_BYTES = 2**13
_SHORT, _LONG = ({name.encode() for name in names} for names in (EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32))
_explicit, _implicit, _length = (struct.Struct(layout).unpack_from for layout in ("<HH2sH", "<HHI", "<I"))


def read_elements(path: Path, *, pixels: bool) -> Elements | None:
    """None for a file that pydicom must read. Pixel data are included if asked for and not compressed."""
    with path.open("rb", buffering=0) as file:
        data = file.readall() if pixels else file.read(_CHUNK_BYTES)
        if data[128:132] != b"DICM":
            return None
        elements: Elements = {}
        at, depth, in_meta, is_implicit = 132, 0, True, False
        while True:
            while at + 12 > len(data):
                if not (more := file.read(len(data))):
                    return None
                data += more
            group, element, kind, length = _explicit(data, at)
            if in_meta and group != 2:
                syntax = elements.get(_TRANSFER_SYNTAX, (b"", b""))[1].rstrip(b"\0 ").decode("latin-1")
                if syntax in ("", ExplicitVRBigEndian, DeflatedExplicitVRLittleEndian):
                    return None
                in_meta, is_implicit = False, syntax == ImplicitVRLittleEndian
            if is_implicit or group == _ITEM_GROUP:
                kind, length = b"", _implicit(data, at)[2]
            elif kind in _LONG:
                at += 4
                (length,) = _length(data, at + 4)
            elif kind not in _SHORT:
                return None
            at += 8
            tag = group << 16 | element
            if depth == 0 and tag == PIXEL_DATA:
                if pixels and at + length <= len(data):
                    elements[tag] = kind, data[at : at + length]
                return elements
            if group == _ITEM_GROUP and element != _ITEM:
                depth -= 1
            elif length == _UNDEFINED:
                if depth == 0:
                    elements[tag] = b"SQ", b""
                depth += 1
            else:
                while at + length > len(data) and (more := file.read(len(data))):
                    data += more
                if depth == 0:
                    elements[tag] = kind, data[at : at + length]
                at += length

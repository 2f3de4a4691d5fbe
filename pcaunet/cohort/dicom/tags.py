"""Reading DICOM attributes, the same way from classic files and from the frames of enhanced ones.

pydicom parses the files. Values are taken from its raw elements, because converting them through its value classes
costs more than parsing, and warns about each small fault that anonymisers leave.
"""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR, tag_for_keyword
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from pcaunet.errors import CaseError

_BINARY_FORMATS = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d"}
_BARE_STARTS = (
    b"\x02\x00\x00\x00",
    b"\x02\x00\x01\x00",
    *(b"\x08\x00%c\x00" % tag for tag in (0, 1, 5, 8, 0x12, 0x16)),
)
_tag = cache(tag_for_keyword)

# Their warnings quote the values that they dislike, such as a patient's name. catch_warnings is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"(pydicom|highdicom)\.")


def starts_as_dicom(path: Path) -> bool:
    """By content: exports often have no suffix, and old ones no preamble."""
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or start.startswith(_BARE_STARTS)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """pydicom parses lazily and raises many kinds of error, so this surrounds all use of a file."""
    try:
        yield
    except (CaseError, MemoryError):
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:160].rstrip(".")
        raise CaseError(f"the DICOM file is damaged or cut short: {detail}", "Export it again.", path) from error


def read_dataset(path: Path, *, pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if pixels and "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    return dataset


class Tags:
    def __init__(self, elements: dict[int, Any]) -> None:
        self._elements = elements

    @classmethod
    def of_file(cls, dataset: Dataset) -> "Tags":
        elements = _elements(dataset)
        for item in dataset.get("MRDiffusionSequence") or ():
            elements |= _elements(item)
        return cls(elements)

    def of_frames(self, dataset: Dataset) -> list["Tags"]:
        """Each frame's own functional groups, over the shared ones, over the file's attributes."""
        if not self.has("PerFrameFunctionalGroupsSequence"):
            return [self]
        shared = self._elements.copy()
        for groups in dataset.get("SharedFunctionalGroupsSequence") or ():
            shared |= _flattened(groups)
        return [Tags(shared | _flattened(groups)) for groups in dataset.PerFrameFunctionalGroupsSequence]

    def has(self, keyword: str) -> bool:
        return _tag(keyword) in self._elements

    def text(self, keyword: str) -> str:
        return self._text(_tag(keyword) or 0)

    def words(self, keyword: str) -> frozenset[str]:
        return frozenset(word.strip() for word in self.text(keyword).upper().split("\\")) - {""}

    def numbers(self, keyword: str) -> tuple[float, ...]:
        tag = _tag(keyword) or 0
        return self._numbers(tag, _representation(tag))

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)

    def private_number(self, vendor: str, creator: str, tag: int, representation: str) -> float | None:
        """`tag` is its usual place. Its block may have moved, and anonymisers may have removed the block's creator."""
        group, element = tag & 0xFFFF0000, tag & 0xFF
        blocks = [block for block in range(0x10, 0x14) if self._text(group | block).upper() == creator]
        if not blocks and vendor not in self.text("Manufacturer").upper():
            return None
        return next(iter(self._numbers(group | blocks[0] << 8 | element if blocks else tag, representation)), None)

    def _text(self, tag: int) -> str:
        value = getattr(self._elements.get(tag), "value", None)
        if isinstance(value, bytes):
            return value.decode("latin-1").strip(" \0")
        return "" if value is None else str(value)

    def _numbers(self, tag: int, representation: str) -> tuple[float, ...]:
        element = self._elements.get(tag)
        if element is None or not element.value:
            return ()
        # Files that lost a private dictionary label such values UN or OB, or not at all.
        code = _BINARY_FORMATS.get(representation if element.VR in (None, "UN", "OB") else element.VR)
        with suppress(ValueError, struct.error):
            if code and element.is_raw:
                unpacked = struct.iter_unpack("><"[element.is_little_endian] + code, element.value)
                return tuple(float(number) for (number,) in unpacked)
            return tuple(map(float, self._text(tag).split("\\")))
        return ()


def _elements(dataset: Dataset) -> dict[int, Any]:
    return {int(tag): element for tag, element in dataset.items()}


def _flattened(groups: Dataset) -> dict[int, Any]:
    """Private groups are left out: Philips repeats standard attributes there, with other values."""
    elements: dict[int, Any] = {}
    for tag in groups.keys():  # noqa: SIM118
        if _representation(tag) == "SQ" and groups[tag].value:
            elements |= _elements(groups[tag].value[0])
    return elements


@cache
def _representation(tag: int) -> str:
    return dictionary_VR(tag) if dictionary_has_tag(tag) else "UN"

"""Reading DICOM attributes, the same way from classic files and from the frames of enhanced ones.

Values are taken from the raw elements, because converting them through pydicom's value classes
costs more than parsing, and warns about each small fault that anonymisers leave.
"""

import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_has_tag, dictionary_VR, keyword_dict
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pydicom.valuerep import TEXT_VR_DELIMS

from pcaunet.cohort.dicom.quick import Elements, read_elements
from pcaunet.errors import CaseError

_BINARY_FORMATS = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d"}
_BARE_STARTS = (
    b"\x02\x00\x00\x00",
    b"\x02\x00\x01\x00",
    *(b"\x08\x00%c\x00" % tag for tag in (0, 1, 5, 8, 0x12, 0x16)),
)
_ABSENT = (b"", b"")
_tag = keyword_dict.__getitem__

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
        if isinstance(error, OSError) and error.strerror:  # Its own text quotes the path.
            raise CaseError(f"a DICOM file cannot be read: {error.strerror}", "Restore access to it.", path) from error
        detail = " ".join(str(error).split())[:160].rstrip(".")
        raise CaseError(f"the DICOM file is damaged or cut short: {detail}", "Export it again.", path) from error


class Tags:
    def __init__(self, elements: Elements, byte_order: str = "<") -> None:
        self._elements, self._byte_order = elements, byte_order

    @classmethod
    def of(cls, dataset: Dataset) -> "Tags":
        return cls(_elements(dataset), ">" if dataset.original_encoding[1] is False else "<")

    def overlaid(self, items: Iterable[Dataset]) -> "Tags":
        elements = self._elements.copy()
        for item in items:
            elements |= _elements(item)
        return Tags(elements, self._byte_order)

    def has(self, keyword: str) -> bool:
        return _tag(keyword) in self._elements

    def raw(self, keyword: str) -> bytes:
        return self._elements.get(_tag(keyword), _ABSENT)[1]

    def text(self, keyword: str) -> str:
        """For codes and numbers, which are ASCII."""
        return self._elements.get(_tag(keyword), _ABSENT)[1].decode("latin-1").strip(" \0")

    def free_text(self, keyword: str) -> str:
        if (text := self.text(keyword)).isascii() and text.isprintable():
            return text
        encodings = convert_encodings(self.text("SpecificCharacterSet").split("\\"))
        return decode_bytes(self.raw(keyword), encodings, TEXT_VR_DELIMS).strip(" \0")

    def words(self, keyword: str) -> frozenset[str]:
        return _words(self.raw(keyword))

    def numbers(self, keyword: str) -> tuple[float, ...]:
        tag = _tag(keyword)
        return _numbers(self._elements[tag], _representation(tag), self._byte_order) if tag in self._elements else ()

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)

    def private_number(self, vendor: str, creator: bytes, tag: int, representation: str) -> float | None:
        """`tag` is its usual place. Its block may have moved, and anonymisers may have removed the block's creator."""
        group = tag & 0xFFFF0000
        for block in range(0x10, 0x14):
            if self._elements.get(group | block, _ABSENT)[1].upper().startswith(creator):
                tag = group | block << 8 | tag & 0xFF
                break
        else:
            if vendor not in self.text("Manufacturer").upper():
                return None
        return next(iter(_numbers(self._elements.get(tag, _ABSENT), representation, self._byte_order)), None)


class DicomFile:
    def __init__(self, path: Path, *, pixels: bool = False) -> None:
        self.path, self._pixels = path, pixels
        self._dataset: Dataset | None = None
        elements = read_elements(path, pixels=pixels)
        self.tags = Tags.of(self.dataset) if elements is None else Tags(elements)

    @property
    def dataset(self) -> Dataset:
        """As pydicom reads it, which is slow."""
        if self._dataset is None:
            self._dataset = dataset = pydicom.dcmread(self.path, stop_before_pixels=not self._pixels, force=True)
            if "TransferSyntaxUID" not in dataset.file_meta:
                implicit, _ = dataset.original_encoding
                dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        return self._dataset

    def items(self, keyword: str) -> Sequence[Dataset]:
        return self.dataset[keyword].value if self.tags.has(keyword) else ()

    def frames(self) -> list[Tags]:
        """Each frame's own functional groups, over the shared ones, over the file's attributes."""
        shared = [item for groups in self.items("SharedFunctionalGroupsSequence") for item in _macros(groups)]
        tags = self.tags.overlaid([*self.items("MRDiffusionSequence"), *shared])
        return [tags.overlaid(_macros(groups)) for groups in self.items("PerFrameFunctionalGroupsSequence")] or [tags]


def _elements(dataset: Dataset) -> Elements:
    """pydicom has left all raw but sequences and the few values that it has used itself."""
    elements = {}
    element: Any
    for tag, element in dataset.items():
        if element.is_raw or isinstance(element.value, bytes):
            elements[int(tag)] = (element.VR or "").encode(), element.value or b""
        elif element.VR == "SQ" or element.is_empty:
            elements[int(tag)] = _ABSENT
        else:
            elements[int(tag)] = (
                b"LO",
                "\\".join(map(str, element.value if element.VM > 1 else [element.value])).encode(),
            )
    return elements


def _macros(groups: Dataset) -> list[Dataset]:
    """Private ones are left out: Philips repeats standard attributes there, with other values."""
    return [item for tag in groups.keys() if _representation(tag) == "SQ" for item in groups[tag].value[:1]]  # noqa: SIM118


@lru_cache(maxsize=256)
def _words(value: bytes) -> frozenset[str]:
    return frozenset(word.strip(" \0") for word in value.decode("latin-1").upper().split("\\")) - {""}


@lru_cache(maxsize=256)
def _numbers(element: tuple[bytes, bytes], usual_representation: str, byte_order: str) -> tuple[float, ...]:
    stated, value = element
    # Files that lost a private dictionary label such values UN or OB, or not at all.
    code = _BINARY_FORMATS.get(usual_representation if stated in (b"", b"UN", b"OB") else stated.decode())
    with suppress(ValueError, struct.error):
        if code:
            return tuple(float(number) for (number,) in struct.iter_unpack(byte_order + code, value))
        return tuple(map(float, value.rstrip(b"\0").split(b"\\")))
    return ()


@cache
def _representation(tag: int) -> str:
    return dictionary_VR(tag) if dictionary_has_tag(tag) else "UN"

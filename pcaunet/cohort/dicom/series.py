"""What each series is, judged by its tags first and its name last."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from pcaunet.cohort.b_values import cluster_b_values
from pcaunet.cohort.dicom.frames import Frame, Layout, lay_out
from pcaunet.cohort.dicom.study import PassedOver, Stack, series_name
from pcaunet.cohort.dicom.tags import Tags
from pcaunet.errors import CaseError

Kind = Literal["t2w", "adc", "dwi", "other"]
NEITHER = "neither T2- nor diffusion-weighted"
NOT_AXIAL = "not axial"
_FEWEST_SLICES = 3
_SHORTEST_T2_ECHO_MS, _SHORTEST_T2_REPETITION_MS = 60, 900
_REJECTED_TYPES = {
    "a localiser": {"LOCALIZER", "SCOUT"},
    "an exponential ADC map": {"EADC", "EXP", "EXP_ADC", "EXPONENTIAL", "ATTNTD"},
    "a map other than ADC": {"FA", "COLFA", "TENSOR", "DIFFUSION_ANISO", "T1 MAP", "T2 MAP", "T1_MAP", "T2_MAP"},
    "not a magnitude image": {"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY"},
    "a projection or subtraction": {"MIP", "MIP_TRA", "MAX_IP", "SUB", "SUBTRACTION", "SCREEN SAVE"},
}
_REJECTED_NAMES = {
    "a localiser": "loc|locali[sz]er|scout|survey|3 ?pl(ane)?|calibration",
    "an exponential ADC map": "e ?adc|exponential|exp adc|adc exp",
    "a map other than ADC": "fa map|colfa|(dti|tensor).* fa|fractional aniso[a-z]*|kurtosis map|t[12] ?map[a-z]*",
}
_B_IN_NAME = re.compile(r"(?<![a-z])[sc]?b(?:val(?:ue)?)? ?(\d{1,4})(?!\d)")


@dataclass(frozen=True)
class Protocol:
    """What the frames of one series, or of one kind of image within it, have in common."""

    uid: str
    number: int | None
    description: str
    started: str
    frame_of_reference: str
    modality: str
    image_type: frozenset[str]
    sequence: frozenset[str]
    """Its scanning sequence and options, in the terms of classic files."""
    sequence_name: str
    echo_ms: float | None
    repetition_ms: float | None
    is_weighted: bool
    """Whether the frames have a b-value above 0. Philips and GE write 0 into every series."""

    @classmethod
    def read(cls, tags: Tags, frame: Frame | None) -> "Protocol":
        number = tags.number("SeriesNumber")
        enhanced = {
            "SE": tags.text("EchoPulseSequence") in ("SPIN", "BOTH"),
            "GR": tags.text("EchoPulseSequence") == "GRADIENT",
            "EP": tags.text("EchoPlanarPulseSequence") == "YES",
            "IR": tags.text("InversionRecovery") == "YES",
            "FS": tags.text("SpectrallySelectedSuppression") == "FAT",
            "3D": tags.text("MRAcquisitionType") == "3D",
            "COLOUR": (tags.number("SamplesPerPixel") or 1) > 1 or "PALETTE" in tags.text("PhotometricInterpretation"),
        }
        return cls(
            uid=tags.text("SeriesInstanceUID"),
            number=None if number is None else int(number),
            description=tags.free_text("SeriesDescription") or tags.free_text("ProtocolName"),
            started=tags.text("SeriesDate") + tags.text("SeriesTime"),
            frame_of_reference=tags.text("FrameOfReferenceUID"),
            modality=tags.text("Modality"),
            image_type=tags.words("FrameType") or tags.words("ImageType"),
            sequence=tags.words("ScanningSequence") | tags.words("ScanOptions") | set(filter(enhanced.get, enhanced)),
            sequence_name=(tags.text("SequenceName") or tags.text("PulseSequenceName")).lower(),
            echo_ms=tags.number("EffectiveEchoTime") or tags.number("EchoTime"),
            repetition_ms=tags.number("RepetitionTime"),
            is_weighted=bool(frame and frame.b_value),
        )

    @property
    def words(self) -> str:
        """The description in lower case, with spaces for its punctuation."""
        return re.sub(r"[^a-z0-9]+", " ", self.description.lower()).strip()

    def says(self, pattern: str) -> bool:
        return re.search(rf"(?<![a-z])({pattern})(?![a-z])", self.words) is not None

    def passed_over(self, reason: str) -> PassedOver:
        return PassedOver(series=self.number, description=self.description, reason=reason)


@lru_cache(maxsize=256)
def classify(protocol: Protocol) -> tuple[Kind, str]:
    """The kind of image, and for "other" what it is."""
    types, sequence = protocol.image_type, protocol.sequence
    if protocol.modality not in ("MR", "") or "COLOUR" in sequence:
        return "other", "not a grey-scale MR image"
    reasons = [reason for reason, marks in _REJECTED_TYPES.items() if marks & types]
    reasons += [reason for reason, pattern in _REJECTED_NAMES.items() if protocol.says(pattern)]
    if reasons:
        return "other", reasons[0]
    is_acquired = "TRACEW" in types or ("ORIGINAL" in types and protocol.is_weighted)
    if _is_typed_adc(protocol) or (not is_acquired and _is_named_adc(protocol)):
        return "adc", ""
    if protocol.is_weighted or "DIFFUSION" in types or ("EP" in sequence and "GR" not in sequence):
        return "dwi", ""
    if "GR" in sequence and "SE" not in sequence:
        return "other", "a gradient-echo series, such as DCE"
    if protocol.says("d?dwi?|diff[a-z]*") and not protocol.says("t2w?"):
        return "dwi", ""
    if protocol.echo_ms and protocol.repetition_ms:
        is_t2 = protocol.echo_ms >= _SHORTEST_T2_ECHO_MS and protocol.repetition_ms >= _SHORTEST_T2_REPETITION_MS
    else:
        is_t2 = "T2" in types or "t2" in protocol.words
    return ("t2w", "") if is_t2 else ("other", NEITHER)


def _is_typed_adc(protocol: Protocol) -> bool:
    return any("ADC" in word for word in protocol.image_type)


def _is_named_adc(protocol: Protocol) -> bool:
    return re.search("adc(?![a-z])|apparent diff", protocol.words) is not None


@dataclass(eq=False)
class Series:
    """The frames of one kind within one DICOM series."""

    protocol: Protocol
    kind: Kind
    frames: list[Frame]
    reason: str = ""
    """Why it is not taken unless the user names it."""
    sources: set[str] = field(default_factory=set)
    """The UIDs of images that it was derived from."""

    @property
    def name(self) -> str:
        return series_name(self.protocol.number, self.protocol.description)

    @property
    def order(self) -> tuple[str, int]:
        """Later series have larger values."""
        return self.protocol.started, self.protocol.number or 0

    @cached_property
    def by_b(self) -> dict[float, list[Frame]]:
        """Empty where no b-value is known. Beside weighted frames, those without one are the b = 0 image."""
        if any(frame.b_value for frame in self.frames):
            return cluster_b_values(self.frames, lambda frame: frame.b_value or 0.0)
        named = _B_IN_NAME.findall(self.protocol.words)
        if len(named) == 1 and self.layout and self.layout.repeats == 1:
            return {float(named[0]): self.frames}
        return {0.0: self.frames} if all(frame.b_value == 0 for frame in self.frames) else {}

    @cached_property
    def layout(self) -> Layout | None:
        """None where the slices do not stack."""
        with suppress(CaseError):
            return lay_out(self.frames, self.name) if self.frames else None
        return None

    @property
    def is_calculated(self) -> bool:
        """Siemens names a computed image's sequence after the range of its fit, as in ep_b50_800."""
        protocol = self.protocol
        return bool(
            any("CALC" in word for word in protocol.image_type)
            or re.search(r"_b\d+_\d+", protocol.sequence_name)
            or re.search(r"calc|synth|comput|magic|\b[cs]dwi|\bcb ?\d", protocol.words)
        )

    def stack(self, b_value: float | None = None) -> Stack:
        frames = self.frames if b_value is None else self.by_b[b_value]
        return Stack(
            series=self.protocol.number,
            description=self.protocol.description,
            frames=tuple((frame.file, frame.index) for frame in frames),
            b_value=b_value,
            calculated=self.kind == "dwi" and self.is_calculated,
        )

    def stacks_by_b(self) -> list[Stack]:
        return [self.stack(b_value) for b_value in self.by_b] or [self.stack()]


def assemble(pieces: Sequence[Series]) -> Iterator[Series]:
    """Joins the pieces of one DICOM series, and parts them again by kind, echo and plane."""
    is_diffusion = any(piece.kind == "dwi" for piece in pieces)
    parts: dict[tuple[object, ...], Series] = {}
    for piece in pieces:
        kind, reason = piece.kind, piece.reason
        if is_diffusion and _may_be_unweighted(piece):
            kind, reason = "dwi", ""
        key = (kind, reason, piece.protocol.echo_ms if kind == "t2w" else None)
        part = parts.setdefault(key, Series(piece.protocol, kind, [], reason))
        part.frames += piece.frames
        part.sources |= piece.sources
    for part in parts.values():
        frames, reason = _usable_frames(part)
        # Some scanners give a map the tags of the image that it was made from; one b-value tells it from a DWI.
        is_map = part.kind == "dwi" and len(part.by_b) == 1 and "TRACEW" not in part.protocol.image_type
        kind = "adc" if is_map and _is_named_adc(part.protocol) else part.kind
        yield Series(part.protocol, kind, frames, part.reason or reason, part.sources)


def _may_be_unweighted(piece: Series) -> bool:
    """On its own, a DWI's b = 0 image can pass for something else: Philips gives it a T2W's tags."""
    types = piece.protocol.image_type
    is_adc_by_name = piece.kind == "adc" and "ORIGINAL" in types and not _is_typed_adc(piece.protocol)
    return piece.kind == "t2w" or is_adc_by_name or piece.reason == NEITHER


def _usable_frames(series: Series) -> tuple[list[Frame], str]:
    """Those of its main plane, each once, and the reason if they make no axial volume."""
    once = {(frame.instance_uid, frame.index, frame.position_mm, frame.b_value): frame for frame in series.frames}
    planes: list[list[Frame]] = []
    for frame in once.values():
        if not any((match := frames)[0].plane.matches(frame.plane) for frames in planes):
            planes.append(match := [])
        match.append(frame)
    frames = max(planes, key=len, default=[])
    if not frames:
        return frames, "its images have no position in the patient"
    if "MOSAIC" in series.protocol.image_type:
        return frames, "a mosaic, as of DTI"
    if len(frames) < 0.75 * len(once):
        return frames, "its slices lie in several planes, as a localiser's do"
    if len({frame.position_mm for frame in frames}) < _FEWEST_SLICES:
        return frames, "too few slices"
    return frames, "" if frames[0].plane.is_axial else NOT_AXIAL

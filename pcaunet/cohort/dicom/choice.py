"""Choosing a study's T2W, diffusion series and ADC map, with a reason for every series left out."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from pcaunet.cohort.b_values import is_same_b
from pcaunet.cohort.case import ReadOptions, SeriesRole
from pcaunet.cohort.dicom.series import NOT_AXIAL, Kind, Protocol, Series
from pcaunet.cohort.dicom.structures import StructureFile
from pcaunet.cohort.dicom.study import LOWEST_HIGH_B, DicomStudy, Stack
from pcaunet.errors import CaseError

Preference = tuple[str, Callable[[Series], object]]
"""What a series lacks if it loses, and its merit. The first preference that tells two series apart decides."""

_KINDS: dict[SeriesRole, Kind] = {"t2w": "t2w", "adc": "adc", "dwi": "dwi", "hbv": "dwi"}
_WIDEST_PROSTATE_VIEW_MM = 300
_THICKEST_PROSTATE_SLICE_MM = 4.9
_SHORTEST_PROSTATE_STACK_MM = 40
_COARSEST_3D_VOXEL_MM = 1.6
_FAT_SUPPRESSED = "fs|fat ?sat|spair|spir|stir|tirm|flair|water"
_SINGLE_SHOT = "haste|ssfse|ssh|sshtse|fase"


def _extent_mm(series: Series, axis: int) -> float:
    return series.layout.grid.extent_mm[axis] if series.layout else 0.0


def _is_thin(series: Series) -> bool:
    return series.layout is None or series.layout.grid.spacing_mm[2] <= _THICKEST_PROSTATE_SLICE_MM


def _is_narrow(series: Series) -> bool:
    plane = series.frames[0].plane
    return bool(np.multiply(plane.size_xy, plane.spacing_mm).min() <= _WIDEST_PROSTATE_VIEW_MM)


def _is_focused(series: Series) -> bool:
    return _is_thin(series) and _is_narrow(series)


def _can_be_resliced(series: Series) -> bool:
    """A 3D T2W is as good in any plane."""
    is_fine = series.layout and max(series.layout.grid.spacing_mm) <= _COARSEST_3D_VOXEL_MM
    return bool(is_fine) and series.kind == "t2w" and series.reason == NOT_AXIAL


def _shows_fat(series: Series) -> bool:
    protocol = series.protocol
    marks = {"FS", "SFS", "IR"} & protocol.sequence or {"W", "WATER", "F", "FAT"} & protocol.image_type
    return not marks and not protocol.says(_FAT_SUPPRESSED)


def _is_multi_shot(series: Series) -> bool:
    return not re.search(r"h2d|ssfse", series.protocol.sequence_name) and not series.protocol.says(_SINGLE_SHOT)


def _is_trace(series: Series) -> bool:
    return bool(series.layout and series.layout.repeats <= len(series.by_b)) and not series.protocol.says("dti|tensor")


_OF_THE_PROSTATE: list[Preference] = [
    ("thicker slices", _is_thin),
    ("a wider field of view", _is_narrow),
    ("too short a stack", lambda series: not 0 < _extent_mm(series, 2) < _SHORTEST_PROSTATE_STACK_MM),
]
_STACKS: Preference = ("slices that do not stack", lambda series: series.layout is not None)
_LATER: Preference = ("an earlier start", lambda series: series.order)


def is_named(protocol: Protocol, choice: int | str) -> bool:
    """By its number, by its description or a part of it, or by a pattern with * and ?."""
    if str(choice).isdecimal():
        return protocol.number == int(choice)
    pattern, description = str(choice).casefold(), protocol.description.casefold()
    return pattern in description or fnmatchcase(description, pattern)


def choose(
    series: Sequence[Series], structures: Sequence[StructureFile], options: ReadOptions, patient: str
) -> DicomStudy:
    chooser = _Chooser(series, options)
    try:
        chosen = chooser.choose(structures)
    except CaseError as error:
        labels = tuple(file.path for file in structures if not file.is_ours)
        chosen = {"problem": (error.cause, error.remedy), "structures": labels}
    passed_over = [one.protocol.passed_over(reason) for one, reason in chooser.reasons.items() if reason]
    passed_over += [file.protocol.passed_over(reason) for file, reason in chooser.rejected_structures]
    passed_over = sorted(dict.fromkeys(passed_over), key=lambda one: one.series or 0)
    return DicomStudy(patient=patient, passed_over=tuple(passed_over), warnings=tuple(chooser.warnings), **chosen)


class _Chooser:
    def __init__(self, series: Sequence[Series], options: ReadOptions) -> None:
        self.series, self.named = series, options.series
        self.reasons = {one: one.reason or "another series was named" for one in series}
        """Empty for those that are taken."""
        self.rejected_structures: list[tuple[StructureFile, str]] = []
        self.warnings: list[str] = []

    def choose(self, structures: Sequence[StructureFile]) -> dict:
        t2w = self._t2w({uid for file in structures if not file.is_ours for uid in file.references})
        dwi = self._dwi(t2w)
        adc, high_b = self._adc(t2w, dwi), self._high_b(t2w, dwi)
        return {
            "t2w": t2w.stack(),
            "dwi": tuple(sorted((stack for one in dwi for stack in one.stacks_by_b()), key=lambda s: s.b_value or 0)),
            "adc": adc and adc.stack(),
            "high_b": tuple(high_b),
            "structures": tuple(file.path for file in structures if self._is_label(file, t2w)),
        }

    def _t2w(self, labelled: set[str]) -> Series:
        candidates = self._candidates("t2w") or list(filter(_can_be_resliced, self.series))
        for series in candidates[:]:
            if series.layout and series.layout.repeats > 1:
                self.reasons[series] = "it holds several volumes"
                candidates.remove(series)
        diffusion = [one for one in self.series if one.kind in ("dwi", "adc") and one.layout and not one.reason]
        preferences: list[Preference] = [
            ("no labels drawn on it", lambda one: bool(labelled & {one.protocol.uid, one.frames[0].instance_uid})),
            ("fat suppression", _shows_fat),
            ("a single-shot sequence", _is_multi_shot),
            *_OF_THE_PROSTATE,
            # An axial T2W of the spine has a prostate scan's geometry; only its place tells it apart.
            ("no diffusion images over it", lambda series: any(_covers(one, series) for one in diffusion)),
            ("derived images", lambda series: "DERIVED" not in series.protocol.image_type),
            ("a 3D sequence", lambda series: "3D" not in series.protocol.sequence),
            _STACKS,
            _LATER,
        ]
        t2w = self._best(candidates, preferences)
        if t2w is None:
            raise CaseError(
                f"the DICOM study has no axial T2W series. It holds {self._inventory()}",
                "Export the T2W with it, or name it with --series t2w=NUMBER.",
            )
        if others := [series.name for series in candidates if series is not t2w]:
            self.warnings.append(f"the study has several axial T2W series: {t2w.name} is used, not {', '.join(others)}")
        return t2w

    def _dwi(self, t2w: Series) -> list[Series]:
        """One series with several b-values, or the several series of one acquisition with one each."""
        candidates = [one for one in self._covering(t2w, "dwi") if one.by_b]
        if "dwi" in self.named and not candidates:
            raise CaseError("the series named as dwi has no b-values in its headers", "Export it with private tags.")
        if "dwi" not in self.named:
            candidates = [series for series in candidates if not series.is_calculated]
        preferences: list[Preference] = [
            ("one b-value", lambda series: _has_several_b(series, candidates)),
            ("another frame of reference", lambda series: _shares_frame(series, t2w)),
            *_OF_THE_PROSTATE,
            ("single directions in place of trace images", _is_trace),
            ("fewer than two b-values up to 1000", lambda series: sum(b <= 1010 for b in series.by_b) > 1),
            _STACKS,
            ("its b-values in separate series", lambda series: len(series.by_b) > 1),
            _LATER,
        ]
        best = self._best(candidates, preferences)
        if best is None:
            return []
        if not _shares_frame(best, t2w):
            self.warnings.append(f"{best.name} and the T2W have different frames of reference; check their alignment")
        chosen = [best]
        if len(best.by_b) == 1:
            for series in sorted(candidates, key=lambda series: series.order, reverse=True):
                is_new = not any(is_same_b(min(series.by_b), min(other.by_b)) for other in chosen)
                if is_new and _is_same_acquisition(series, best):
                    chosen.append(series)
                    self.reasons[series] = ""
        return chosen

    def _adc(self, t2w: Series, dwi: Sequence[Series]) -> Series | None:
        candidates = self._covering(t2w, "adc")
        if "adc" not in self.named:
            candidates = [series for series in candidates if self._belongs(series, dwi)]
        kinship: list[Preference] = [("less in common with the DWI", lambda one: _kinship(one, dwi[0]))] if dwi else []
        return self._best(candidates, [_STACKS, *kinship, *_OF_THE_PROSTATE, _LATER])

    def _high_b(self, t2w: Series, dwi: Sequence[Series]) -> list[Stack]:
        found = []
        for series in sorted(self._covering(t2w, "hbv"), key=lambda one: one.order, reverse=True):
            stacks = series.stacks_by_b()
            if "hbv" in self.named:
                stacks = stacks[-1:]
            elif series in dwi or (series.is_calculated and not self._belongs(series, dwi)):
                continue
            elif not series.by_b:
                is_one_volume = series.layout and series.layout.repeats == 1
                stacks *= bool(is_one_volume and (series.is_calculated or series.protocol.says("high ?b?|hbv")))
                self.reasons[series] = "a diffusion series whose headers give no b-values"
            elif dwi and not series.is_calculated and not _adds_high_b(series, dwi):
                continue
            else:
                stacks = [stack for stack in stacks if (stack.b_value or 0) >= LOWEST_HIGH_B]
                self.reasons[series] = f"its b-values are below {LOWEST_HIGH_B:g}"
            if stacks:
                self.reasons[series] = ""
            found += stacks
        return found

    def _belongs(self, derived: Series, dwi: Sequence[Series]) -> bool:
        """Whether it was computed from the chosen DWI, as far as the headers tell."""
        if not dwi:
            return True
        parents = [one for one in self.series if one.kind == "dwi" and one.frames and not one.is_calculated]
        closest = max(_kinship(derived, parent) for parent in (*parents, *dwi))
        if any(_kinship(derived, parent) == closest for parent in dwi):
            return True
        self.reasons[derived] = f"derived from another acquisition than {dwi[0].name}"
        return False

    def _is_label(self, file: StructureFile, t2w: Series) -> bool:
        ours = t2w.protocol.frame_of_reference
        if file.is_ours:
            self.rejected_structures.append((file, "automatic structures that pcaunet wrote are not labels"))
        elif ours and file.frames_of_reference and ours not in file.frames_of_reference:
            if t2w.protocol.uid in file.references:
                return True
            self.rejected_structures.append((file, "its structures lie in another frame of reference than the T2W"))
        else:
            return True
        return False

    def _candidates(self, role: SeriesRole) -> list[Series]:
        if role not in self.named:
            return [series for series in self.series if series.kind == _KINDS[role] and not series.reason]
        choice = self.named[role]
        named = [series for series in self.series if series.frames and is_named(series.protocol, choice)]
        if not named:
            raise CaseError(
                f"no series matches --series {role}={choice}. The study holds {self._inventory()}",
                "Name one of them by its number or description.",
            )
        exact = [series for series in named if series.protocol.description.casefold() == str(choice).casefold()]
        named = exact or named
        named = [series for series in named if series.kind == _KINDS[role]] or named
        return [series for series in named if not series.reason] or named

    def _covering(self, t2w: Series, role: SeriesRole) -> list[Series]:
        """Where none covers the T2W, all stay, so that the reader can say how far off they are.

        Scans of the whole pelvis go where the prostate has an ADC map and a high-b image of its own.
        """
        candidates = self._candidates(role)
        covering = [series for series in candidates if _covers(series, t2w)] or candidates
        self.reasons |= {one: "it does not cover the T2W" for one in candidates if one not in covering}
        own = [one for one in self.series if one.layout and not one.reason and _is_focused(one) and _covers(one, t2w)]
        has_high_b = any(one.kind == "dwi" and max(one.by_b, default=np.inf) >= LOWEST_HIGH_B for one in own)
        if self.named.keys() & {role, "dwi"} or not (has_high_b and any(one.kind == "adc" for one in own)):
            return covering
        self.reasons |= {one: "it is of the whole pelvis" for one in covering if not _is_focused(one)}
        return list(filter(_is_focused, covering))

    def _best(self, candidates: Sequence[Series], preferences: Sequence[Preference]) -> Series | None:
        merits = {series: [merit(series) for _, merit in preferences] for series in candidates}
        best = max(candidates, key=merits.__getitem__, default=None)
        if best is not None:
            for series in candidates:
                pairs = zip(preferences, merits[series], merits[best], strict=True)
                lack = next((lack for (lack, _), its, top in pairs if its != top), "nothing to tell it apart")
                self.reasons[series] = "" if series is best else f"beside {best.name}, it has {lack}"
        return best

    def _inventory(self) -> str:
        notes = {"t2w": "T2W", "adc": "an ADC map", "dwi": "diffusion-weighted", "other": ""}
        entries = []
        for series in self.series:
            gaps = f"; {series.layout.describe_missing()}" if series.layout and series.layout.missing else ""
            is_repeated = series.kind == "t2w" and series.layout and series.layout.repeats > 1
            note = series.reason or ("several volumes" if is_repeated else notes[series.kind])
            entries.append(f"{series.name} ({note}{gaps})")
        return ", ".join(dict.fromkeys(entries)) or "no images"


def _shares_frame(series: Series, other: Series) -> bool:
    frames = {series.protocol.frame_of_reference, other.protocol.frame_of_reference}
    return len(frames) == 1 or "" in frames


def _covers(series: Series, t2w: Series) -> bool:
    if series.layout is None or t2w.layout is None:
        return True
    grid = series.layout.grid
    return bool(np.all(np.abs(grid.index_zyx(t2w.layout.grid.centre_mm) / grid.shape_zyx - 0.5) < 0.5))


def _shares_grid(series: Series, other: Series) -> bool:
    return bool(series.layout and other.layout and series.layout.grid.matches(other.layout.grid))


def _shares_timing(series: Series, other: Series) -> bool:
    ours, theirs = series.protocol, other.protocol
    return (ours.echo_ms, ours.repetition_ms) == (theirs.echo_ms, theirs.repetition_ms)


def _is_same_acquisition(series: Series, other: Series) -> bool:
    return len(series.by_b) == 1 and _shares_grid(series, other) and _shares_timing(series, other)


def _has_several_b(series: Series, among: Sequence[Series]) -> bool:
    """Some scanners store each b-value of an acquisition as a series of its own."""
    return len(series.by_b) > 1 or any(
        _is_same_acquisition(other, series) and not is_same_b(min(other.by_b), min(series.by_b)) for other in among
    )


def _adds_high_b(series: Series, dwi: Sequence[Series]) -> bool:
    """A repeat of the chosen acquisition, a DTI or a scan of the whole pelvis adds nothing."""
    known = [b_value for one in dwi for b_value in one.by_b]
    is_new = not any(is_same_b(max(series.by_b), b_value) for b_value in known)
    is_as_good = all(merit(series) >= merit(dwi[0]) for merit in (_is_thin, _is_narrow, _is_trace))
    return is_new and is_as_good and max(series.by_b) >= LOWEST_HIGH_B


def _kinship(derived: Series, parent: Series) -> tuple[float, ...]:
    """Signs that one series was computed from another, the surest first."""
    number, parent_number = derived.protocol.number or 0, parent.protocol.number or 0
    return (
        derived.protocol.uid == parent.protocol.uid,
        any(frame.instance_uid in derived.sources for frame in parent.frames),
        _shares_grid(derived, parent),
        bool({frame.acquired for frame in derived.frames} & {frame.acquired for frame in parent.frames} - {""}),
        _shares_timing(derived, parent),
        number // 100 == parent_number > 0,  # GE numbers the maps of series 9 from 900.
        derived.protocol.words.startswith(parent.protocol.words),
        parent_number <= number,
        -abs(number - parent_number),
    )

"""Telling from the names of files and folders whose each image is and what it shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from pcaunet.cohort.case import Source
from pcaunet.cohort.folders import report_unused, stem
from pcaunet.cohort.roles import VAGUE, Files, patient_in_id, plain, role_of
from pcaunet.errors import PcaunetError
from pcaunet.scan import CHANNELS

NUMBERED = re.compile(r"(.+)_(\d{4})")
_MOST_CHANNELS = 5
_OTHER_SEQUENCE = re.compile(r"(?:(.+?)[-_ .])??(?:t2w?[-_ .]?)?(?:(cor|sag)|dce|ktrans|t1w?)", re.IGNORECASE)
_WEAK_SUFFIX = re.compile(r"images?|img|scans?|prostate|cancer|tumou?r|b\d+")
"""Ids end in these too, so they name a role only where another file shares what stands before them."""

Reading = tuple[str, str]
"""A case id and a role."""


def name_files(paths: Sequence[Path], root: Path) -> Files:
    """A file's role comes from its whole name, else its suffix, else its folder, and is T2W otherwise."""
    case_ids = _case_folders([path for path in paths if _is_role(stem(path))], root)
    numbers = _channel_numbers([path for path in paths if path.parent not in case_ids])
    readings: dict[Path, list[Reading]] = {}
    others = {}
    for path in paths:
        name, case_id = stem(path), case_ids.get(path.parent)
        if other := _OTHER_SEQUENCE.fullmatch(name):
            others[path] = other[1] or case_id or name, bool(other[2])
        elif case_id:
            readings[path] = [(case_id, role) for role in _roles_in_case_folder(path)[:1]]
        elif path in numbers:
            case_id, number = numbers[path]
            readings[path] = [(case_id, role) for role in CHANNELS[number : number + 1]]
        else:
            readings[path] = _readings(name, _folder_role(path, root))
    shared = Counter(case_id for some in readings.values() for case_id in dict(some))
    files: Files = {}
    for path, some in readings.items():
        if some:
            case_id, role = max(some, key=lambda reading: shared[reading[0]])
            files.setdefault(case_id, []).append((role, Source(path=path)))
    unused = [path for path, some in readings.items() if not some]
    for path, (case_id, is_other_plane) in others.items():
        if case_id not in files:
            problem = ("its name says that this is not an axial T2W", "Add the case's T2W, or rename the file.")
            files[case_id] = [("t2w", Source(path=path, problem=problem))]
        elif not is_other_plane:
            unused.append(path)
    report_unused(unused, "have a name that says neither T2W, ADC, high-b, DWI nor a label")
    return files


def patient_folders(files: Files) -> dict[str, str]:
    """By case id, for <patient>/<study>/ trees. Folders such as train/ or a centre's are few, and hold many cases."""
    folders = {case_id: sources[0][1].path.parent for case_id, sources in files.items()}
    studies = Counter(folder.parent for folder in folders.values())
    if len(set(folders.values())) < len(folders) or len(studies) <= max(studies.values(), default=0):
        return {}
    grouped = {case_id: folder.parent for case_id, folder in folders.items() if studies[folder.parent] > 1}
    return {case_id: parent.name for case_id, parent in grouped.items() if not patient_in_id(case_id)}


def _is_role(name: str) -> bool:
    """A whole name such as b10 is more likely a case's than a b-value."""
    return not (role_of(name) or "dwi:").startswith("dwi:")


def _case_folders(role_files: Sequence[Path], root: Path) -> dict[Path, str]:
    """The id of each: its name, or its whole path where names repeat. A subfolder such as masks/ is its parent's."""
    folders = Counter(path.parent for path in role_files)
    owners = {folder: folder.parent if folder != root and _is_role(folder.name) else folder for folder in folders}
    if sum(count for folder, count in folders.items() if owners[folder] == root) < 2:
        owners = {folder: owner for folder, owner in owners.items() if owner != root}  # scan.nii.gz is a case
    repeated = len({owner.name for owner in owners.values()}) < len(set(owners.values()))
    return {
        folder: "_".join(owner.relative_to(root).parts) if repeated and owner != root else owner.name
        for folder, owner in owners.items()
    }


def _roles_in_case_folder(path: Path) -> list[str]:
    name = stem(path)
    if plain(name) == "empty":  # Prostate158's mask of a case without a tumour
        return [] if any(path.parent.glob("adc_tumor_reader1.*")) else ["lesion"]
    return [role for _, role in _suffixes(f"case_{name}")]


def _folder_role(path: Path, root: Path) -> str | None:
    """Of a folder inside the cohort; what the cohort itself and its parents are called is irrelevant."""
    return next((role_of(name) for name in reversed(path.relative_to(root).parts[:-1]) if _is_role(name)), None)


def _suffixes(name: str) -> list[Reading]:
    """Each way to cut the name into an id and a role, the shortest id first."""
    cuts = re.finditer(r"(?<=.)[-_ .]+", name)
    return [(name[: cut.start()], role) for cut in cuts if (role := role_of(name[cut.end() :]))]


def _readings(name: str, folder_role: str | None) -> list[Reading]:
    """The likeliest first."""
    readings = _suffixes(name)
    endings = [plain(name[len(case_id) :]) for case_id, _ in readings]
    if folder_role and folder_role not in (*CHANNELS, "dwi"):
        # In a folder of masks, case_mask and case_t2w are both that folder's kind of mask.
        vague = [
            role in CHANNELS or re.fullmatch(VAGUE, ending) for (_, role), ending in zip(readings, endings, strict=True)
        ]
        readings = [
            (case_id, folder_role if unsaid else role) for (case_id, role), unsaid in zip(readings, vague, strict=True)
        ]
    if all(map(_WEAK_SUFFIX.fullmatch, endings)):
        own_role = role_of(name) if _is_role(name) and not _WEAK_SUFFIX.fullmatch(plain(name)) else None
        readings.insert(0, (name, own_role or folder_role or "t2w"))
    return readings


def _channel_numbers(paths: Sequence[Path]) -> dict[Path, tuple[str, int]]:
    """Tells <case>_0000, nnU-Net's channel numbers, from ids that merely count up, such as scan_0017."""
    groups: dict[str, dict[Path, int]] = defaultdict(dict)
    for path in paths:
        if found := NUMBERED.fullmatch(stem(path)):
            groups[found[1]][path] = int(found[2])
    groups = {case_id: group for case_id, group in groups.items() if max(group.values()) < _MOST_CHANNELS}
    if not any(0 in group.values() for group in groups.values()):
        return {}
    if len(groups) == 1:
        [(case_id, group)] = groups.items()
        if len(group) > 1 and plain(case_id) in (
            "case",
            "patient",
            "scan",
            "subject",
            "prostate",
            "prostatex",
            "image",
        ):
            names = ", ".join(path.name for path in group)
            raise PcaunetError(
                f"{names} could be the channels of one case or the T2W scans of several. "
                "End the names in _t2w, _adc and _hbv, or write a manifest."
            )
    return {path: (case_id, number) for case_id, group in groups.items() for path, number in group.items()}

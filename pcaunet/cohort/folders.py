"""Folders of image files, in which names say whose each file is and what it shows."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pcaunet.cohort.case import IMAGE_SUFFIX, Source, is_dicom
from pcaunet.cohort.roles import Files, plain, role_of
from pcaunet.errors import PcaunetError
from pcaunet.scan import CHANNELS

logger = logging.getLogger(__name__)

NUMBERED = re.compile(r"(.+)_(\d{4})")
_MOST_CHANNELS = 5
_OUR_OUTPUT = re.compile(r"plan\.json|case\.json|\..+\.lock")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_OTHER_FORMATS = (".hdr", ".mgz", ".mnc", ".par", ".zip", ".tar", ".tar.gz", ".nii.bz2", ".img.gz")
_OTHER_SEQUENCE = re.compile(r"(.+?)(?:[-_ .]t2w?)?[-_ .](?:cor|sag|dce|ktrans|t1w?)", re.IGNORECASE)
_DICOM_PROBES = 20


@dataclass
class Listing:
    images: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    has_dicom: bool = False


def stem(path: Path) -> str:
    return IMAGE_SUFFIX.sub("", path.name)


def walk(root: Path, skip: Callable[[Path, list[str]], bool] = lambda folder, children: False) -> Listing:
    """Follows links. Leaves out hidden files, our own runs and results, and the folders that `skip` picks."""

    def refuse(error: OSError) -> None:
        raise PcaunetError(f"{error.filename} cannot be listed: {error.strerror}. Mend that, or move it away.")

    listing, unread = Listing(), []
    for name, children, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        loops = (
            folder != root
            and folder.is_symlink()
            and any(above.resolve().is_relative_to(folder.resolve()) for above in folder.parents)
        )
        if loops or (folder != root and any(map(_OUR_OUTPUT.fullmatch, names))):
            children.clear()
        elif skip(folder, children):
            listing.skipped.append(folder)
            children.clear()
        else:
            children[:] = sorted(child for child in children if child[0] != "." and child not in _SYSTEM_FOLDERS)
            visible = sorted(name for name in names if name[0] != ".")
            listing.images += [folder / name for name in visible if IMAGE_SUFFIX.search(name)]
            unread += [folder / name for name in visible if name.lower().endswith(_OTHER_FORMATS)]
            others = [name for name in visible if not IMAGE_SUFFIX.search(name)]
            probes = others[:: 1 + len(others) // _DICOM_PROBES]
            listing.has_dicom = listing.has_dicom or any(is_dicom(folder / name) for name in probes)
    _report(unread, "are archives or in a format other than NIfTI, MHA, NRRD and DICOM")
    return listing


def name_files(paths: Sequence[Path], root: Path) -> Files:
    """A file's role comes from its whole name, else its suffix, else its folder, and is T2W otherwise."""
    case_folders = _case_folders({path.parent for path in paths if _names_only_role(path)}, root)
    channel_numbers = _channel_numbers([path for path in paths if path.parent not in case_folders])
    files: Files = defaultdict(list)
    unused = []
    others = []
    for path in paths:
        role: str | None
        if path.parent in case_folders:
            case_id, role = case_folders[path.parent], _role_in_case_folder(path)
        elif path in channel_numbers:
            case_id, number = channel_numbers[path]
            role = CHANNELS[number] if number < len(CHANNELS) else None
        elif other := _OTHER_SEQUENCE.fullmatch(stem(path)):
            others.append((other[1], path))
            continue
        else:
            case_id, role = _split(stem(path), _folder_role(path, root))
        if role:
            files[case_id].append((role, Source(path=path)))
        else:
            unused.append(path)
    for case_id, path in others:
        if case_id in files:
            logger.debug("%s is another sequence of case %s.", path, case_id)
        else:
            problem = ("its name says that this is not an axial T2W", "Add the case's T2W, or rename the file.")
            files[case_id].append(("t2w", Source(path=path, problem=problem)))
    _report(unused, "have a name that says neither a channel nor a label")
    return dict(files)


def _names_only_role(path: Path) -> bool:
    """As in <case>/t2w.nii.gz. A name such as b10 is more likely a case's."""
    role = role_of(stem(path))
    return role is not None and not role.startswith("dwi:")


def _case_folders(folders: set[Path], root: Path) -> dict[Path, str]:
    """The id of each: its name, or its whole path where names repeat. A subfolder such as masks/ is its parent's."""
    owners = {folder: folder.parent if folder != root and role_of(folder.name) else folder for folder in folders}
    names = Counter(owner.name for owner in set(owners.values()))
    repeated = max(names.values(), default=1) > 1
    return {
        folder: "_".join(owner.relative_to(root).parts) if repeated and owner != root else owner.name
        for folder, owner in owners.items()
    }


def _role_in_case_folder(path: Path) -> str | None:
    name = stem(path)
    if plain(name) == "empty":  # Prostate158's mask of a case without a tumour
        return None if any(path.parent.glob("adc_tumor_reader1.*")) else "lesion"
    return role_of(name) or _split(name, None, default=None)[1]


def _folder_role(path: Path, root: Path) -> str | None:
    """Of a folder inside the cohort; what the cohort itself and its parents are called is irrelevant."""
    roles = (role_of(name) for name in reversed(path.relative_to(root).parts[:-1]))
    return next((role for role in roles if role and not role.startswith("dwi:")), None)


def _split(name: str, folder_role: str | None, default: str | None = "t2w") -> tuple[str, str | None]:
    """Into id and role, at the first separator after which a role is named."""
    for separator in re.finditer(r"(?<=.)[-_ .]+", name):
        if role := role_of(name[separator.end() :]):
            vague = plain(name[separator.end() :]).removesuffix("s") in ("seg", "mask", "label", "segmentation")
            return name[: separator.start()], folder_role if vague and folder_role not in (None, *CHANNELS) else role
    return name, folder_role or default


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


def _report(paths: Sequence[Path], reason: str) -> None:
    if paths:
        logger.warning("%d files are not used, such as %s: they %s.", len(paths), paths[0], reason)

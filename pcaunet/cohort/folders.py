"""What a folder tree holds."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pcaunet.cohort.case import IMAGE_SUFFIX, is_dicom, start_of
from pcaunet.errors import PcaunetError

logger = logging.getLogger(__name__)

_OUR_MARKS = {".pcaunet.json", ".pcaunet.lock", ".pcaunet-run"}
_OUR_DOCUMENTS = {"plan.json", "case.json"}
"""Users have files of these names too."""
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_OTHER_FORMATS = (".hdr", ".mgz", ".mnc", ".par", ".zip", ".tar", ".tar.gz", ".nii.bz2", ".img.gz")
_DICOM_PROBES = 20


@dataclass
class Listing:
    images: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    has_dicom: bool = False


def stem(path: Path) -> str:
    return IMAGE_SUFFIX.sub("", path.name)


def is_our_output(folder: Path, file_names: Sequence[str]) -> bool:
    """Whether a folder with these files is a run or a model, or holds results."""
    return not _OUR_MARKS.isdisjoint(file_names) or any(
        b'"format_version"' in start_of(folder / name, 256) for name in _OUR_DOCUMENTS.intersection(file_names)
    )


def walk(root: Path, skip: Callable[[Path, list[str]], bool] = lambda folder, children: False) -> Listing:
    """Follows links. Leaves out hidden files, our own runs and results, and the folders that `skip` picks."""

    def refuse(error: OSError) -> None:
        raise PcaunetError(f"{error.filename} cannot be listed: {error.strerror}. Mend that, or move it away.")

    listing, unread = Listing(), []
    for name, children, names in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder != root and (is_our_output(folder, names) or _leads_back(folder, root)):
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
    report_unused(unread, "are archives or in a format other than NIfTI, MHA, NRRD and DICOM")
    return listing


def _leads_back(folder: Path, root: Path) -> bool:
    route = (above for above in folder.parents if above.is_relative_to(root))
    return folder.is_symlink() and any(above.resolve().is_relative_to(folder.resolve()) for above in route)


def report_unused(paths: Sequence[Path], reason: str) -> None:
    if paths:
        logger.warning("%d files are not used, such as %s: they %s.", len(paths), paths[0], reason)

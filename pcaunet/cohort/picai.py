"""PI-CAI's labels, which come apart from its scans as the picai_labels tree."""

import logging
from pathlib import Path

from pcaunet.cohort.case import Source
from pcaunet.cohort.folders import stem, walk
from pcaunet.cohort.manifest import open_table
from pcaunet.cohort.roles import PICAI_ID, Files
from pcaunet.cohort.spreadsheet import Table

logger = logging.getLogger(__name__)

_TREE = "picai_labels"
_LESIONS, _ANATOMY = "csPCa_lesion_delineations", "anatomical_delineations"
_FOLDERS = {
    "gland": [f"{_ANATOMY}/whole_gland/AI/{name}" for name in ("Bosma22b", "Guerbet23")] + ["gland"],
    "zones": [f"{_ANATOMY}/zonal_pz_tz/AI/{name}" for name in ("HeviAI23", "Yuan23")] + ["zones"],
    "lesion": [f"{_LESIONS}/human_expert/{name}" for name in ("resampled", "Pooch25", "original")] + ["lesion"],
    "lesion:ai": [f"{_LESIONS}/AI/Bosma22a", "lesion_ai"],
}
"""The first folder that has a case serves it."""


def is_label_tree(folder: Path, children: list[str]) -> bool:
    return _LESIONS in children or _ANATOMY in children or (folder.name == _TREE and "lesion" in children)


def trees_beside(folder: Path, files: Files) -> list[Path]:
    """For PI-CAI's scans, picai_labels cloned next to their folder."""
    tree = folder.parent / _TREE
    return [tree] if tree.is_dir() and any(map(PICAI_ID.fullmatch, files)) else []


def add_labels(tree: Path, files: Files, *, scans_given: bool) -> list[Table]:
    """Adds the tree's masks to the cases, and returns its marksheet. Without scans, the masks are the cases."""
    scanned, without_scans = set(files), set()
    for role, folders in _FOLDERS.items():
        present = [tree / name for name in reversed(folders) if (tree / name).is_dir()]
        for case_id, path in {stem(path): path for folder in present for path in walk(folder).images}.items():
            if case_id in scanned or not scans_given:
                files.setdefault(case_id, []).append((role, Source(path=path)))
            else:
                without_scans.add(case_id)
    logger.info("Taking the labels from %s.", tree)
    if without_scans:
        logger.warning("%d studies have labels there but no scans here, and are left out.", len(without_scans))
    marksheets = filter(Path.is_file, (tree / "clinical_information" / "marksheet.csv", tree / "marksheet.csv"))
    return [table for table in map(open_table, marksheets) if table]

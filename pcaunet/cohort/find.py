"""From whatever a user calls a cohort to its cases. No voxel is read."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pcaunet.cohort import nnunet, picai
from pcaunet.cohort.case import IMAGE_SUFFIX, Case, ReadOptions, is_dicom, patient_hash
from pcaunet.cohort.dicom.study import DicomStudy
from pcaunet.cohort.folders import walk
from pcaunet.cohort.manifest import is_prostate158, lists_files, open_table, read_manifest, read_rows
from pcaunet.cohort.names import name_files, patient_folders
from pcaunet.cohort.roles import Files, build_case
from pcaunet.cohort.spreadsheet import TABLE_SUFFIXES, Table
from pcaunet.errors import PcaunetError

logger = logging.getLogger(__name__)


def find_cases(path: Path, options: ReadOptions = ReadOptions()) -> list[Case]:  # noqa: B008 (frozen)
    """The cases of a manifest, in its order, or of a folder or a single image, by id.

    A fault of one case waits in that case until it is read. A fault of the cohort as a whole raises PcaunetError.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise PcaunetError(f"{path} does not exist. Give a manifest, a folder of scans or a scan.")
    # A file keeps its own name: data managers link it to a name without a suffix.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    cases = _from_folder(path, options) if path.is_dir() else _from_file(path, options)
    if not cases:
        raise PcaunetError(f"{path} holds no cases. Give a manifest, or a folder of NIfTI, MHA, NRRD or DICOM scans.")
    _check_distinct(cases, path)
    return cases


def _from_file(path: Path, options: ReadOptions) -> list[Case]:
    if IMAGE_SUFFIX.search(path.name):
        return _build(name_files([path], path.parent), [], options)
    if path.name == nnunet.DESCRIPTION:
        return _from_folder(path.parent, options)
    if is_dicom(path):
        raise PcaunetError(f"{path} is one DICOM file. Give the folder that holds the study.")
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz", ".7z"):
        raise PcaunetError(f"{path} is an archive. Unpack it, and give the folder.")
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise PcaunetError(f"{path} is in a format that cannot be read. Save it as .xlsx or 'CSV UTF-8'.")
    table = open_table(path)
    if table is None:
        raise PcaunetError(f"{path} has no header row with case_id and a column such as t2w. Add one.")
    return read_manifest(table, options)


def _from_folder(folder: Path, options: ReadOptions) -> list[Case]:
    tables, unreadable = _tables(folder)
    manifests = [table for table in tables if lists_files(table)]
    if (files := nnunet.dataset_files(folder, options)) is not None:
        return _build(files, [table for table in tables if table not in manifests], options)
    if len(manifests) > 1 and not all(map(is_prostate158, manifests)):
        names = ", ".join(table.path.name for table in manifests)
        raise PcaunetError(f"{folder} holds several manifests: {names}. Give the one that you mean.")
    if manifests:
        logger.info("Taking the cases from %s.", " and ".join(table.path.name for table in manifests))
        return [case for table in manifests for case in read_manifest(table, options)]
    if unreadable:
        raise PcaunetError(f"{unreadable[0]} If it is not about this cohort's cases, move it out of the folder.")
    listing = walk(folder, skip=picai.is_label_tree)
    files = name_files(listing.images, folder)
    studies = []
    if listing.has_dicom or not (files or listing.skipped):
        from pcaunet.cohort.dicom.find import find_studies

        studies = find_studies(folder, options)
    for tree in listing.skipped or picai.trees_beside(folder, files):
        tables += picai.add_labels(tree, files, scans_given=bool(files or studies))
    return _build(files, tables, options, studies)


def _tables(folder: Path) -> tuple[list[Table], list[PcaunetError]]:
    """Those at the top of the folder that have a column of case ids, and why others could not be read."""
    tables, unreadable = [], []
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (a DICOM folder has thousands)
        if name.lower().endswith(TABLE_SUFFIXES) and not name.startswith((".", "~$")):
            try:
                tables.append(open_table(folder / name))
            except PcaunetError as error:
                unreadable.append(error)
    return [table for table in tables if table], unreadable


def _build(
    files: Files, tables: list[Table], options: ReadOptions, studies: Sequence[tuple[str, DicomStudy]] = ()
) -> list[Case]:
    """The tables add clinical facts to the cases that they list."""
    facts: dict[str, dict[str, Any]] = {case_id: {} for case_id in files}
    for case_id, name in patient_folders(files).items():
        facts[case_id]["patient"] = patient_hash(name)
    for case_id, study in studies:
        facts[case_id] = {"dicom": study, "patient": study.patient}
    for table in tables:
        rows = [row for row in read_rows(table) if row.facts]
        for row in rows:
            facts.get(row.case_id, {}).update(row.facts)
        if rows and (unlisted := sorted(facts.keys() - {row.case_id for row in rows})):
            logger.warning("%s says nothing of %d cases, such as %s.", table.path, len(unlisted), unlisted[0])
    return [build_case(case_id, files.get(case_id, ()), options, **facts[case_id]) for case_id in sorted(facts)]


def _check_distinct(cases: list[Case], path: Path) -> None:
    """Also on a file system that ignores letter case."""
    seen: dict[str, Case] = {}
    for case in cases:
        other = seen.setdefault(unicodedata.normalize("NFC", case.case_id).casefold(), case)
        if other is not case:
            fault = "is listed twice" if other.case_id == case.case_id else f"collides with '{other.case_id}'"
            raise PcaunetError(f"{path}: the case id '{case.case_id}' {fault}. Give each scan an id of its own.")

"""A table with a row for each case. Prostate158's files and PI-CAI's marksheet are such tables too."""

import difflib
import logging
import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pcaunet.cohort.case import (
    IMAGE_SUFFIX,
    AdcUnit,
    Case,
    ReadOptions,
    SeriesRole,
    Source,
    patient_hash,
    series_choice,
)
from pcaunet.cohort.dicom.study import DicomStudy
from pcaunet.cohort.roles import build_case, plain, role_of
from pcaunet.cohort.spreadsheet import Table, read_table
from pcaunet.errors import CaseError, PcaunetError

logger = logging.getLogger(__name__)

_FILES = ("t2w", "adc", "hbv", "dwi", "dicom", "gland", "zones", "lesion")
_FACTS = ("patient_id", "cspca", "psa", "simulated")
_CHOICES = {"labels_by": ("index", "position"), "adc_unit": get_args(AdcUnit)}
_SETTINGS = (*_CHOICES, *(f"{role}_series" for role in get_args(SeriesRole)))
_COLUMNS = {plain(name): name for name in ("case_id", "dicom", *_FACTS, *_SETTINGS)} | {
    "patient": "patient_id",
    "casecspca": "cspca",
    "psangml": "psa",
    "dicomfolder": "dicom",
    "dicompath": "dicom",
}
_OTHER_ID_COLUMNS = ("case", "id")
_NOT_A_CASE = re.compile(r"#.*|\W+|((grand )?total|sum|mean|average|median):?", re.IGNORECASE)
"""In a row without files: a comment, a rule or a summary."""
_NOT_AVAILABLE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "–", "—", "?", "unknown"}
_YES = {"1", "yes", "y", "true", "positive", "ja", "wahr", "oui", "vrai", "waar", "verdadero", "vero"}
_NO = {"0", "no", "n", "false", "negative", "nein", "falsch", "non", "faux", "onwaar", "falso"}


@dataclass
class Row:
    case_id: str
    files: list[tuple[str, Path]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of the case."""
    settings: dict[str, str] = field(default_factory=dict)


def open_table(path: Path) -> Table | None:
    """None where no row names a column of case ids."""
    return read_table(path, lambda cells: bool(_id_columns(cells)) and any(map(_key, cells)))


def lists_files(table: Table) -> bool:
    """As a manifest does, unlike a table of clinical data or results, in which a column such as adc holds numbers."""
    keys = [_key(name) for name in table.columns]
    cells = (cell for row in table.rows.values() for key, cell in zip(keys, row, strict=False) if key)
    return "t2w" in keys or "dicom" in keys or any(IMAGE_SUFFIX.search(cell) or cell.endswith(".dcm") for cell in cells)


def read_manifest(table: Table, options: ReadOptions) -> list[Case]:
    _check_unknown_columns(table)
    rows = read_rows(table)
    if rows and not any(row.files or "cspca" in row.facts or "problem" in row.facts for row in rows):
        raise PcaunetError(f"{table.path} names no files. Fill in a column of {', '.join(_FILES)}.")
    return [_case(row, options) for row in rows]


def read_rows(table: Table) -> list[Row]:
    id_columns = _id_columns(table.columns)
    keys = [_key(name) for name in table.columns]
    for index, key in enumerate(keys):
        if key and key in keys[:index]:
            both = f"'{table.columns[keys.index(key)]}' and '{table.columns[index]}'"
            raise PcaunetError(f"{table.path}: the columns {both} both give {key}. Remove or rename one.")
    rows = []
    for number, cells in table.rows.items():
        where = f"row {number} of {table.path.name}"
        row = Row("_".join(cells[index] for index in id_columns))
        if any(cells[len(keys) :]):
            row.facts["problem"] = f"{where} has more cells than the header. Put quotes round a cell with a comma."
        for key, cell in zip(keys, cells, strict=False):
            try:
                _take(row, key, cell, table)
            except ValueError as error:
                row.facts.setdefault("problem", f"{where} has {key} '{cell}'. Write {error}, or leave it empty.")
        if all(cells[index] for index in id_columns):
            if row.files or not _NOT_A_CASE.fullmatch(row.case_id):
                rows.append(row)
        elif row.files or "cspca" in row.facts:
            raise PcaunetError(f"row {number} of {table.path} has no case_id. Fill it in, or remove the row.")
    return rows


def _key(column: str) -> str | None:
    return _COLUMNS.get(plain(column)) or role_of(column)


def _id_columns(columns: list[str]) -> list[int]:
    names = [plain(column) for column in columns]
    for wanted in (["caseid"], ["patientid", "studyid"], *([name] for name in _OTHER_ID_COLUMNS)):
        if set(wanted) <= set(names):
            return [names.index(name) for name in wanted]
    return []


def _take(row: Row, key: str | None, cell: str, table: Table) -> None:
    """Raises a ValueError that says what the cell should hold."""
    if key == "patient_id" and cell:
        row.facts["patient"] = patient_hash(cell)
    elif key is None or key == "case_id" or cell.casefold() in _NOT_AVAILABLE:
        return
    elif key in ("cspca", "simulated"):
        word = re.sub(r"[.,]0+$", "", cell.casefold())
        if word not in _YES | _NO:
            raise ValueError("1 or 0")
        row.facts[key] = word in _YES
    elif key == "psa":
        row.facts[key] = _psa(cell)
    elif key in _CHOICES:
        word = re.sub(r"^1[.,]0+e-0?", "1e-", cell.casefold())  # a spreadsheet turns 1e-3 into 1.00E-03
        if word not in _CHOICES[key]:
            raise ValueError(" or ".join(_CHOICES[key]))
        row.settings[key] = word
    elif key in _SETTINGS:
        row.settings[key] = cell
    else:
        row.files.append((key, _path(table, cell)))


def _psa(cell: str) -> float:
    number = re.sub(r"[\s']|(ng/ml|[uμ]g/l)$", "", unicodedata.normalize("NFKC", cell).casefold())
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
        raise ValueError(f"{number.replace(',', '.')} or {number.replace(',', '')}, whichever you mean")
    if "," in number and "." in number:
        number = re.sub(r"[.,](?=\d{3}[.,])", "", number)  # the first is then a thousands separator
    if not re.fullmatch(r"\+?(\d{1,6}([.,]\d*)?|[.,]\d+)(e[-+]?\d\d?)?", number):
        raise ValueError("a number in ng/mL")
    return float(number.replace(",", "."))


def _path(table: Table, cell: str) -> Path:
    return table.path.parent / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 (Path's can raise)


def _check_unknown_columns(table: Table) -> None:
    for index, name in enumerate(table.columns):
        if _key(name) or plain(name) in (*_OTHER_ID_COLUMNS, "psad", "t2anatomyreader2"):
            continue
        names_files = any(IMAGE_SUFFIX.search(row[index]) for row in table.rows.values())
        absent = {*_FILES, *_FACTS, *_SETTINGS} - set(map(_key, table.columns))
        meant = difflib.get_close_matches(name.casefold(), sorted(absent), n=1, cutoff=0.8)
        if meant and (names_files or meant[0] not in _FILES):
            raise PcaunetError(f"{table.path} has a column '{name}'. If it means {meant[0]}, call it that; "
                               "if not, give it a name less like it.")  # fmt: skip
        if names_files:
            logger.warning("%s: the column '%s' is not used; files go under %s.", table.path, name, ", ".join(_FILES))


def _case(row: Row, options: ReadOptions) -> Case:
    series = {
        key.removesuffix("_series"): series_choice(cell) for key, cell in row.settings.items() if key not in _CHOICES
    }
    choices = {key: cell for key, cell in row.settings.items() if key in _CHOICES}
    options = options.model_copy(update={**choices, "series": options.series | series})
    facts = dict(row.facts)
    if folder := dict(row.files).get("dicom"):
        try:
            facts["dicom"] = study = _only_study(folder, options)
            facts.setdefault("patient", study.patient)
        except CaseError as error:
            logger.warning("%s", error.describe(row.case_id))
            facts.setdefault("problem", f"{error.cause}. {error.remedy}")  # The folder may bear the patient's name.
    files = [(role, Source(path=path)) for role, path in row.files if role != "dicom"]
    return build_case(row.case_id, files, options, **facts)


def _only_study(folder: Path, options: ReadOptions) -> DicomStudy:
    from pcaunet.cohort.dicom.find import find_studies

    if not folder.is_dir():
        raise CaseError("the DICOM folder does not exist", "Correct the path in the manifest.", folder)
    studies = [study for _, study in find_studies(folder, options)]
    usable = [study for study in studies if not study.problem] or studies[:1]
    if len(usable) != 1:
        cause = f"the folder holds {len(usable)} DICOM studies where one is needed"
        raise CaseError(cause, "Give each study a folder and a row of its own.", folder)
    return usable[0]


def is_prostate158(table: Table) -> bool:
    return "prostate158_zones" in map(_key, table.columns)

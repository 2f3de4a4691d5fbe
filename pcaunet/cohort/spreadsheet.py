"""Tables as spreadsheets save them, with every cell as the text that was typed."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcaunet.errors import PcaunetError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
LARGEST_TABLE_BYTES = 2**26
_SEPARATORS = ",;\t|"
_END = "\uffff"
"""A last line that ends up inside a cell if a quote is left open."""

Rows = list[list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: dict[int, list[str]]
    """By row number as a spreadsheet shows it. Each has at least a cell for every column."""


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """What stands under the first row that is a header. None where no row is."""
    if path.stat().st_size > LARGEST_TABLE_BYTES:
        raise PcaunetError(f"{path} is larger than a table may be ({LARGEST_TABLE_BYTES >> 20} MiB). Split it.")
    workbook = zipfile.is_zipfile(path)
    tables = []
    for rows in _sheets(path) if workbook else _splits(path):
        start = next((index for index, row in enumerate(rows) if is_header(row)), None)
        if start is not None:
            tables.append(_table(path, rows, start))
    if workbook and len(tables) > 1:
        raise PcaunetError(f"{path} has {len(tables)} sheets that list cases. Save the one you mean as its own file.")
    return max(tables, key=lambda table: len(table.columns), default=None)


def _table(path: Path, rows: Rows, start: int) -> Table:
    if any(cell.endswith(_END) and cell != _END for cell in rows[-1]):
        raise PcaunetError(f"row {len(rows)} of {path} opens a quote that is never closed. Close it, or remove it.")
    columns = rows[start]
    body = {
        number: row + [""] * (len(columns) - len(row))
        for number, row in enumerate(rows[start + 1 :], start + 2)
        if any(row) and row not in (columns, [_END])
    }
    return Table(path, columns, body)


def _splits(path: Path) -> Iterator[Rows]:
    """The text split by each separator in turn."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise PcaunetError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    for separator in _SEPARATORS:
        try:
            rows = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=separator, skipinitialspace=True)
            yield [[re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in row] for row in rows]
        except csv.Error as error:
            raise PcaunetError(f"{path} is not a CSV table: {error}. Save it again as 'CSV UTF-8'.") from None


def _sheets(path: Path) -> list[Rows]:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > 4 * LARGEST_TABLE_BYTES:
                raise ValueError("it is too large")
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some writers state too few rows
            return [[[_shown(cell) for cell in row] for row in sheet.iter_rows()] for sheet in sheets]
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise PcaunetError(f"{path} cannot be read as a workbook: {error}. Save it as .xlsx or 'CSV UTF-8'.") from None


def _shown(cell: Any) -> str:
    if type(cell.value) in (int, float) and cell.value % 1 == 0:
        padded = re.fullmatch("0+", cell.number_format)
        return str(int(cell.value)).zfill(len(padded[0]) if padded else 0)
    return "" if cell.value is None else str(cell.value).strip()

"""CSV files that both scripts and spreadsheets read right."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcaunet.files import write_bytes

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Writes the named columns. None, NaN and a key that a row lacks are empty cells."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    text = buffer.getvalue()
    # Excel needs the byte order mark to read UTF-8, but a plain script takes it for part of the first name.
    write_bytes(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
    return value if value == value else None

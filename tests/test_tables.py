import csv

import numpy as np
import pytest

from pcaunet.tables import write_table


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    values = ["=1+1", "-2+3", "\t@A1", -2.5, np.float32(0.25), 'a, "b"\nc', None, np.nan, 0]
    write_table(tmp_path / "t.csv", [{"id": 1, "=x": value, "unasked": 5} for value in values], ["=x", "id", "absent"])
    header, *rows = read(tmp_path / "t.csv")
    assert header == ["'=x", "id", "absent"]
    assert [row[0] for row in rows] == ["'=1+1", "'-2+3", "'\t@A1", "-2.5", "0.25", 'a, "b"\nc', "", "", "0"]
    assert all(row[1:] == ["1", ""] for row in rows)


@pytest.mark.parametrize(("text", "start"), [("Muller", b"case_id"), ("Müller", b"\xef\xbb\xbfcase_id")])
def test_the_mark_that_excel_needs_is_written_only_beyond_ascii(tmp_path, text, start):
    write_table(tmp_path / "t.csv", [{"case_id": text}], ["case_id"])
    assert (tmp_path / "t.csv").read_bytes().startswith(start)
    assert read(tmp_path / "t.csv") == [["case_id"], [text]]

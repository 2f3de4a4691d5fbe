"""Cohorts to predict, and ways to look at the results."""

import csv
import shutil
import subprocess
import sys

from pcaunet.files import file_hash
from pcaunet.scan import CHANNELS


def copy_cohort(small_cohort, folder, case_ids=("a", "b", "c")):
    """A manifest of the three simulated test scans in turn, without labels, which a test may damage."""
    rows = []
    for number, case_id in enumerate(case_ids):
        source = small_cohort[1].parent / f"sim_test_{number % 3:03d}"
        (folder / f"scan{number}").mkdir(parents=True)
        files = {channel: f"scan{number}/{channel}.nii.gz" for channel in CHANNELS}
        for channel, name in files.items():
            shutil.copyfile(source / f"{channel}.nii.gz", folder / name)
        rows.append({"case_id": case_id, **files, "psa": 5 + number})
    with (folder / "cohort.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "cohort.csv"


def rows_of(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return {row["case_id"]: row for row in csv.DictReader(file)}


def contents(folder):
    """The hash of each file that a user sees."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: file_hash(path) for name, path in files.items() if "/." not in f"/{name}"}


def start_python(program, *arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], stdout=pipe, stderr=pipe, text=True)

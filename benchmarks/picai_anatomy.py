"""The PI-CAI label files, for the benchmarks that use them."""

import csv
from pathlib import Path

import SimpleITK as sitk

from pcaunet.geometry import Volume

WRONG_GLAND = "11050_1001070"


def studies(data: Path) -> list[dict[str, str]]:
    """The marksheet's rows, each with its case_id."""
    with (data / "picai_labels" / "marksheet.csv").open(newline="") as file:
        rows = [{**row, "case_id": f"{row['patient_id']}_{row['study_id']}"} for row in csv.DictReader(file)]
    return [row for row in rows if row["case_id"] != WRONG_GLAND]


def read_mask(data: Path, kind: str, case_id: str) -> Volume:
    return Volume.from_sitk(sitk.ReadImage(data / "picai_labels" / kind / f"{case_id}.nii.gz", sitk.sitkUInt8))

"""Paints simulated scans, with hard mimics, onto the real PI-CAI glands, zones and expert lesion outlines.

Writes train.csv, development.csv and test.csv, with one study a patient. The outlines stay under PI-CAI's licence.

    python benchmarks/paint_picai.py DATA OUT
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from picai_anatomy import read_mask, studies
from scipy import ndimage

from pcaunet.parallel import in_threads
from pcaunet.scan import Labels
from pcaunet.simulation.cohort import COLUMNS, write_case
from pcaunet.simulation.gland import HARD
from pcaunet.simulation.scanner import paint
from pcaunet.simulation.shapes import extent_zyx, window_around
from pcaunet.tables import write_table

PATIENTS = {"train": 160, "development": 60, "test": 120}
SHARE_POSITIVE = 0.45
PIXELS, PIXEL_MM = 216, 0.6
SEED = 0


def split(rows: list[dict]) -> dict[str, list[dict]]:
    shuffled = [rows[index] for index in np.random.default_rng(SEED).permutation(len(rows))]
    one_each = {row["patient_id"]: row for row in shuffled}.values()
    positives, negatives = ([row for row in one_each if row["case_csPCa"] == answer] for answer in ("YES", "NO"))
    splits = {}
    for name, count in PATIENTS.items():
        chosen = [positives.pop() if i < round(SHARE_POSITIVE * count) else negatives.pop() for i in range(count)]
        splits[name] = sorted(chosen, key=lambda row: row["case_id"])
    return splits


def anatomy(data: Path, case_id: str, rng: np.random.Generator) -> Labels:
    """In the study's own slices, with the gland up to 10 mm off centre."""
    gland = read_mask(data, "gland", case_id).canonical()
    source = gland.grid
    centre_zyx = (extent_zyx(gland.array).sum(0) - 1) / 2 + rng.uniform(-10, 10, 3) / source.spacing_mm[::-1]
    centre_zyx[0] = (source.size_xyz[2] - 1) / 2
    size_xyz, spacing_mm = (PIXELS, PIXELS, source.size_xyz[2]), (PIXEL_MM, PIXEL_MM, source.spacing_mm[2])
    grid = source.centred(source.position_mm(centre_zyx), size_xyz, spacing_mm)
    gland, lesion = (
        mask.with_array((mask.array > 0).view(np.uint8)).resampled(grid, "nearest")
        for mask in (gland, read_mask(data, "lesion", case_id))
    )
    # Another model drew the zones, so they are cut to the gland and grown to fill it.
    zones = read_mask(data, "zones", case_id).resampled(grid, "nearest").array * gland.array
    near = window_around(grid, extent_zyx(gland.array), 0)
    nearest = ndimage.distance_transform_edt(zones[near] == 0, spacing_mm[::-1], False, True)
    zones[near] = zones[near][tuple(nearest)] * gland.array[near]
    return Labels(gland=gland, zones=gland.with_array(zones), lesion=lesion)


def paint_study(data: Path, out: Path, row: dict) -> dict:
    def make():
        rng = np.random.default_rng([SEED, int(row["study_id"])])
        labels = anatomy(data, row["case_id"], rng)
        cells = {"patient_id": row["patient_id"], "psa": row["psa"]}
        return paint(row["case_id"], labels, rng, HARD), labels, cells

    return write_case(out, row["case_id"], {"seed": SEED, "difficulty": repr(HARD)}, make)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=PATIENTS, help="paint one of the three sets")
    arguments = parser.parse_args()
    for name, chosen in split(studies(arguments.data)).items():
        if arguments.only in (None, name):
            rows = list(in_threads(partial(paint_study, arguments.data, arguments.out), chosen, name))
            write_table(arguments.out / f"{name}.csv", rows, COLUMNS)
            print(f"{name}.csv: {len(rows)} simulated scans, {sum(row['cspca'] for row in rows)} positive")


if __name__ == "__main__":
    main()

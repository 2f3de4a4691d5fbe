"""What the parts of side_by_side.py share: cohorts in both tools' layouts, timed commands and Dice."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

import pcaunet
from pcaunet.files import write_json
from pcaunet.machine import usable_cpus
from pcaunet.tables import write_table

HERE = Path(__file__).resolve().parent
OUR_COMMANDS = Path(sys.executable).parent
CPUS = usable_cpus()


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def read_json(path):
    return json.loads(path.read_bytes())


@dataclass(frozen=True)
class Bench:
    data: Path
    out: Path
    part: str
    peers: Path
    model: Path
    seconds: float
    budgets_seconds: list[float]
    most_cases: int | None
    results: dict

    @property
    def folder(self):
        return self.out / self.part

    def run(self, *command, allowed=(0,), **variables):
        """The wall time of a whole command. What it prints goes to the part's log."""
        folders = {f"nnUNet_{name}": self.out / "nnunet" / name for name in ("raw", "preprocessed", "results")}
        variables |= folders | {"nnUNet_def_n_proc": CPUS}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command, path = list(map(str, command)), self.folder / "commands.log"
        with path.open("a") as log:
            print("\n$", *command, file=log, flush=True)
            start = perf_counter()
            code = subprocess.call(command, stdout=log, stderr=log, env=environment)
            seconds = perf_counter() - start
        if code not in allowed:
            raise RuntimeError(f"{' '.join(command)} ended with {code}. See {path}")
        return seconds

    def ours(self, name, *arguments, **options):
        return self.run(OUR_COMMANDS / f"pcaunet_{name}", *arguments, **options)

    def rival(self, name, *arguments):
        return self.run(self.peers.with_name(f"nnUNetv2_{name}"), *arguments)

    def once(self, name, measure):
        """Keeps a costly step's figures, so that a later failure in the part does not repeat it."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            write_json(path, measure())
        return read_json(path)

    def rows(self, cohort):
        folder = self.data / "promise12"
        with (folder / f"{cohort}.csv").open(newline="") as file:
            rows = [row | {key: str(folder / row[key]) for key in ("t2w", "gland")} for row in csv.DictReader(file)]
        return rows[: self.most_cases]

    def manifest(self, rows, columns=("t2w", "gland")):
        path, columns = self.folder / f"{rows[0]['case_id']}_{len(rows)}_{'_'.join(columns)}.csv", ["case_id", *columns]
        write_table(path, [{column: row[column] for column in columns} for row in rows], columns)
        return path

    def nnunet_images(self, rows, folder):
        fresh(folder)
        for row in rows:
            shutil.copyfile(row["t2w"], folder / f"{row['case_id']}_0000.nii.gz")
        return folder

    def nnunet_dataset(self, number, cohort):
        """A raw data set of which nothing is planned or preprocessed yet."""
        rows, name = self.rows(cohort), f"Dataset{number:03d}_{cohort}"
        fresh(self.out / "nnunet" / "preprocessed" / name).rmdir()
        folder = fresh(self.out / "nnunet" / "raw" / name)
        self.nnunet_images(rows, folder / "imagesTr")
        labels = fresh(folder / "labelsTr")
        for row in rows:
            shutil.copyfile(row["gland"], labels / f"{row['case_id']}.nii.gz")
        description = {"channel_names": {"0": "T2"}, "labels": {"background": 0, "gland": 1}}
        write_json(folder / "dataset.json", description | {"numTraining": len(rows), "file_ending": ".nii.gz"})

    def dice(self, predictions):
        """On validation.csv, by one judge for both tools. A failed case counts as 0."""
        reference = self.manifest(self.rows("validation"))
        evaluation = pcaunet.evaluate_predictions(predictions, reference, flat="gland", bootstraps=0, plots=False)
        by_case = {score.case_id: float(score.overlaps["gland"].dice) for score in evaluation.scores}
        values = list(by_case.values())
        return {"mean": np.mean(values), "lowest": min(values), "by_case": by_case, "failed": evaluation.failures}

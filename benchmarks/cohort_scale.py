"""Predict a large cohort of real-sized three-channel cases, of which 1% are broken.

A few simulated scans (T2W 384×384×21) are linked many times. It prints time and memory along the run, the time of an
unchanged rerun, and what pages and maps add to a masks-only run. The model needs all three channels, as the demo's has.
Memory is read from /proc, so it needs Linux.

    python benchmarks/cohort_scale.py MODEL [--cases 1500] [--compared 100] [--folder DIR]
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from pcaunet.cohort.images import write_image
from pcaunet.machine import usable_cpus
from pcaunet.scan import CHANNELS
from pcaunet.simulation.anatomy import random_anatomy, random_grid
from pcaunet.simulation.scanner import paint
from pcaunet.tables import write_table

DISTINCT_SCANS = 6
PARTS = 5


@dataclass
class Timing:
    code: int
    seconds: float
    cpu_seconds: float
    peak_mb: float
    samples: np.ndarray
    """Rows of the clock's time and the resident MB."""


def make_cohort(folder: Path, cases: int) -> tuple[list[dict], set[str]]:
    """The manifest's rows, and the ids of the broken cases."""
    for seed in range(DISTINCT_SCANS):
        rng = np.random.default_rng(seed)
        grid = random_grid(rng, small=False)
        labels = random_anatomy(rng, grid.centred(grid.centre_mm, (384, 384, 21), (0.5, 0.5, 3.0)), seed % 3 != 2)
        for channel, image in paint("simulated", labels, rng).images.items():
            write_image(image.with_array(image.array.astype(np.int16)), folder / f"{seed}_{channel}.nii.gz")
    rows, broken = [], set()
    for number in range(cases):
        case_id = f"case{number:05d}"
        (folder / case_id).mkdir()
        for channel in CHANNELS:
            source, path = (
                folder / f"{number % DISTINCT_SCANS}_{channel}.nii.gz",
                folder / case_id / f"{channel}.nii.gz",
            )
            if number % 100 == 7 and channel == CHANNELS[number // 100 % 3]:
                path.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
                broken.add(case_id)
            else:
                path.hardlink_to(source)
        files = {channel: f"{case_id}/{channel}.nii.gz" for channel in CHANNELS}
        rows.append({"case_id": case_id, **files, "psa": 6.5, "simulated": 1})
    return rows, broken


def predict(*arguments: object) -> Timing:
    command = [str(Path(sys.executable).with_name("pcaunet_predict")), *map(str, arguments)]
    started, samples = time.monotonic(), []
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        samples.append((time.time(), pages * os.sysconf("SC_PAGESIZE") / 2**20))
        time.sleep(0.05)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"exit {process.returncode} from {' '.join(command)}")
    seconds, cpu_seconds = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    return Timing(process.returncode, seconds, cpu_seconds, usage.ru_maxrss / 1024, np.array(samples))


def print_course(first: Timing, out: Path) -> None:
    done_at = np.sort([path.stat().st_mtime for path in out.glob("*/case.json")])
    edges = np.linspace(0, len(done_at) - 1, PARTS + 1).astype(int)
    for start, stop in pairwise(edges):
        clock, resident_mb = first.samples.T
        peak_mb = resident_mb[(clock >= done_at[start]) & (clock <= done_at[stop])].max(initial=0)
        seconds = (done_at[stop] - done_at[start]) / max(stop - start, 1)
        print(f"  cases {start + 1:5d} to {stop + 1:5d}: {seconds:.2f} s a case, at most {peak_mb:.0f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", type=int, default=1500)
    parser.add_argument("--compared", type=int, default=100, help="cases that are run with and without --masks-only")
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        cohort, out = Path(scratch, "cohort"), Path(scratch, "out")
        rows, broken = make_cohort(cohort, options.cases)
        write_table(cohort / "all.csv", rows, list(rows[0]))
        write_table(cohort / "some.csv", rows[: options.compared], list(rows[0]))

        first = predict("-i", cohort / "all.csv", "-m", options.model, "-o", out)
        with (out / "cases.csv").open(encoding="utf-8-sig", newline="") as table:
            status = {row["case_id"]: row["status"] for row in csv.DictReader(table)}
        right = status == {row["case_id"]: "failed" if row["case_id"] in broken else "ok" for row in rows}
        print(f"{len(rows)} simulated cases, {len(broken)} broken, on {usable_cpus()} CPUs: exit {first.code}")
        print(f"exactly the broken cases failed: {right}")
        print(f"first run: {first.seconds:.1f} s ({first.cpu_seconds:.1f} s of CPU), at most {first.peak_mb:.0f} MB")
        print_course(first, out)
        size_mb = sum(path.stat().st_size for path in out.rglob("*")) / 2**20
        print(f"output: {size_mb / len(rows):.1f} MB a case")

        again = predict("-i", cohort / "all.csv", "-m", options.model, "-o", out)
        share = again.seconds / first.seconds
        print(f"unchanged rerun: {again.seconds:.1f} s ({again.cpu_seconds:.1f} s of CPU), {share:.1%} of the first")

        some = ("-i", cohort / "some.csv", "-m", options.model, "-o")
        count = min(options.compared, len(rows))
        full = first if count == len(rows) else predict(*some, Path(scratch, "full"))
        masks = predict(*some, Path(scratch, "masks"), "--masks-only")
        for name, seconds, cpu_seconds in (
            ("masks only, with start-up", masks.seconds, masks.cpu_seconds),
            ("pages and maps add", full.seconds - masks.seconds, full.cpu_seconds - masks.cpu_seconds),
        ):
            print(f"{name}: {seconds / count:.2f} s a case ({cpu_seconds / count:.2f} s of CPU), over {count} cases")
    return int(not right or first.code != bool(broken))


if __name__ == "__main__":
    sys.exit(main())

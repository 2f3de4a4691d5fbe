"""Time from a DICOM study to aligned channels, beside picai_prep's conversion of the same study to MHA files.

    python benchmarks/dicom_import.py DATA PEER_PYTHON

PEER_PYTHON is an interpreter that has picai_prep. Each tool runs in a process that has imported it and done the job
once; the figure is the median of the further runs. picai_prep gets the series' names and writes T2W, ADC and the
scanner's high-b. We choose the series, fit the high-b image and register, and write nothing, since no step needs it.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

from pcaunet.cohort.find import find_cases
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.loading import load_scan
from pcaunet.preprocessing.registration import align_diffusion
from pcaunet.scan import CHANNELS

PEER = """
import json, sys, tempfile, time
from pathlib import Path
from picai_prep import Dicom2MHAConverter

folder, runs = Path(sys.argv[1]), []
names = {
    "t2w": ["t2_tse_tra"],
    "adc": ["ep2d_diff_tra_DYNDIST_ADC", "ep2d_diff_tra_DYNDIST_MIX_ADC"],
    "hbv": ["ep2d_diff_tra_DYNDISTCALC_BVAL", "ep2d_diff_tra_DYNDIST_MIXCALC_BVAL"],
}
settings = {
    "mappings": {channel: {"SeriesDescription": some} for channel, some in names.items()},
    "archive": [{"patient_id": "a", "study_id": "b", "path": str(p.relative_to(folder))} for p in folder.glob("*/*")],
}
for _ in range(int(sys.argv[2])):
    with tempfile.TemporaryDirectory() as out:
        wall, cpu = time.perf_counter(), time.process_time()
        Dicom2MHAConverter(input_dir=folder, output_dir=out, dcm2mha_settings=settings).convert()
        runs.append((time.perf_counter() - wall, time.process_time() - cpu))
        if len(list(Path(out).rglob("*.mha"))) != 3:
            sys.exit("picai_prep did not write three images")
print(json.dumps(runs))
"""


def time_ours(folder: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    [case] = find_cases(folder)
    scan = load_scan(case, CHANNELS, DiffusionPlan())
    align_diffusion(scan, scan.middle_box)
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer_python")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    for folder in sorted((arguments.data / "dicom" / "prostatex").iterdir()):
        command = [arguments.peer_python, "-c", PEER, folder, str(arguments.runs + 1)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        theirs = np.median(json.loads(output.splitlines()[-1])[1:], axis=0)
        ours = np.median([time_ours(folder) for _ in range(arguments.runs + 1)][1:], axis=0)
        for clock, our_s, their_s in zip(("wall", "CPU"), ours, theirs, strict=True):
            print(f"{folder.name} {clock}: {our_s:.2f} s, picai_prep {their_s:.2f} s, {their_s / our_s:.1f}× faster")


if __name__ == "__main__":
    main()

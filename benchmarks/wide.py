"""Times each command and its Python call on simulated scans of the usual size and of 1024×1024×45, and on many cases.

    python benchmarks/wide.py MODEL [--only usual large many] [--cases 5] [--many 1500]

MODEL needs all three channels, as the demo's has. A command's time includes its start-up; the call's does not.
Memory is the command's peak, so it needs Linux.
"""

import argparse
import logging
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pcaunet
from pcaunet.cohort.images import read_image, write_image
from pcaunet.simulation.cohort import simulate_case
from pcaunet.tables import write_table

SIZES = {"usual": (384, 384, 21), "large": (1024, 1024, 45)}
FIELD_OF_VIEW_MM = (192, 192, 72)
NETWORKS = ("seresnet", "unetpp", "attention")
SHORT = {"budget": "cpu", "training.steps_per_epoch": 3, "locator.training.steps_per_epoch": 3}


def write_cohort(folder, cases, size_xyz=None):
    """Without a size the scans are tiny. Beyond the first twenty, they repeat with one voxel changed."""
    rows, simulated = [], [simulate_case(seed, small=not size_xyz) for seed in range(min(cases, 20))]
    for number in range(cases):
        scan, labels = simulated[number % len(simulated)]
        t2w = scan.t2w.with_array(scan.t2w.array.copy())
        t2w.array[0, 0, 0] += number
        volumes = {**scan.images, "t2w": t2w, "gland": labels.gland, "zones": labels.zones, "lesion": labels.lesion}
        if size_xyz:
            grid = t2w.grid.centred(t2w.grid.centre_mm, size_xyz, np.divide(FIELD_OF_VIEW_MM, size_xyz))
            volumes |= {name: volumes[name].resampled(grid, "nearest") for name in ("gland", "zones", "lesion")}
            volumes["t2w"] = pcaunet.Volume(t2w.resampled(grid).array.astype(np.int16), grid)
        for name, volume in volumes.items():
            write_image(volume, folder / f"{number}_{name}.nii.gz")
        rows.append(
            {"case_id": f"case{number}", "simulated": 1, **{name: f"{number}_{name}.nii.gz" for name in volumes}}
        )
    write_table(folder / "cohort.csv", rows, list(rows[0]))
    return folder / "cohort.csv"


def write_dicom(cohort, folder):
    """The same scans as the studies that a scanner exports."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import dicom_builders as dicom

    for case in pcaunet.find_cases(cohort):
        t2w, adc, hbv = (read_image(case.images[name])[0] for name in ("t2w", "adc", "hbv"))
        tags = {"study": case.case_id, "patient": case.case_id, "PatientSex": "M", "StudyTime": "101500"}
        dicom.save(
            folder / case.case_id,
            dicom.slices(2, "t2", t2w.array.clip(0), t2w.grid, **tags),
            dicom.adc_map(3, "adc", adc.array.clip(0), adc.grid, **tags),
            dicom.slices(4, "b1400", hbv.array.clip(0), hbv.grid, DiffusionBValue=1400, **dicom.ECHO_PLANAR, **tags),
        )
    return folder


def measure(title, command, call=None):
    program, *arguments = map(str, command)
    started = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(f"pcaunet_{program}"), *arguments],
        stdout=subprocess.DEVNULL,
        stderr=(errors := tempfile.TemporaryFile()),  # noqa: SIM115
    )
    # The kernel's ru_maxrss would count what this process held when it started the command.
    status, peak_kb = Path(f"/proc/{process.pid}/status"), 0
    while process.poll() is None:
        peak_kb = max([peak_kb, *map(int, re.findall(r"VmHWM:\s*(\d+)", status.read_text()))])
        time.sleep(0.02)
    line = f"{title:<34}command {time.perf_counter() - started:6.1f} s {peak_kb / 1024:6.0f} MB"
    if process.returncode:
        errors.seek(0)
        sys.exit(f"{title}: {errors.read().decode()}")
    if call:
        started = time.perf_counter()
        call()
        line += f"   call {time.perf_counter() - started:6.1f} s"
    print(line, flush=True)


def plan_and_train(name, cohort, model, folder, settings=SHORT, calls=True):
    chosen = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    measure(
        f"{name}: plan",
        ["plan", "-i", cohort, "-o", folder / "run", *chosen],
        calls and (lambda: pcaunet.plan_cohort(cohort, folder / "run_", settings=settings)),
    )
    measure(
        f"{name}: train 3 steps",
        ["train", "-i", folder / "run", "--fold", "all", "--epochs", 1, "--locator", model],
        calls and (lambda: pcaunet.train_model(folder / "run_", folds="all", epochs=1, locator=model)),
    )


def by_size(name, cohort, model, folder):
    def predict(title, models, *flags, cohort=cohort, **options):
        out = folder / title.replace(" ", "_")
        measure(
            f"{name}: predict, {title}",
            ["predict", "-i", cohort, "-o", out, "-m", *models, *flags],
            lambda: pcaunet.predict_cohort(cohort, f"{out}_", models, **options),
        )
        return out

    plan_and_train(name, cohort, model, folder)
    out = predict("masks", [model], "--masks-only", masks_only=True)
    predict("reports", [model])
    predict("Grad-CAM", [model], "--gradcam", gradcam=True)
    predict("five members", [model] * 5, "--masks-only", masks_only=True)
    predict("bundled model", ["bundled"], "--masks-only", masks_only=True)
    studies = write_dicom(cohort, folder / "dicom")
    predict("from DICOM", [model], "--masks-only", cohort=studies, masks_only=True)
    predict(
        "to DICOM",
        [model],
        "--masks-only",
        "--dicom=seg,rtstruct",
        cohort=studies,
        masks_only=True,
        dicom="seg,rtstruct",
    )
    measure(
        f"{name}: evaluate", ["evaluate", "-i", out, "-r", cohort], lambda: pcaunet.evaluate_predictions(out, cohort)
    )
    measure(f"{name}: explain one case", ["explain", "-i", cohort, "-m", model, "-o", folder / "why", "--max-cases", 1])
    if name == "usual":
        measure("export to ONNX", ["export", "-m", model, "-o", folder / "onnx"])
    for network in NETWORKS if name == "usual" else ():
        pcaunet.plan_cohort(cohort, folder / network, settings=SHORT | {"network.architecture": network})
        pcaunet.train_model(folder / network, folds="all", epochs=1, locator=model)
        predict(network, [folder / network], "--masks-only", masks_only=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*SIZES, "many"], default=[*SIZES, "many"])
    parser.add_argument("--cases", type=int, default=5)
    parser.add_argument("--many", type=int, default=1500)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in pcaunet.__all__:
        getattr(pcaunet, name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "work")
        for name in options.only:
            if name in SIZES:
                by_size(name, write_cohort(folder / "scans", options.cases, SIZES[name]), options.model, folder)
            for cases in (options.many // 10, options.many) if name == "many" else ():
                cohort = write_cohort(folder / f"scans{cases}", cases)
                plan_and_train(f"{cases} tiny scans", cohort, options.model, folder / str(cases), calls=None)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()

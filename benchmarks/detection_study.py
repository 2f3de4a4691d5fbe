"""Trains detectors for equal time on the cohort from paint_picai.py, and scores them. All of it is simulated.

    python benchmarks/detection_study.py PAINTED OUT --on development cross_entropy focal dice
    python benchmarks/detection_study.py PAINTED OUT --on test --seeds 0,1,2 default no_prior gunashekar2022 saha2020

Time is CPU time on one thread, so the result does not depend on what else runs. Several copies may share OUT.
"""

import argparse
import json
import logging
import os
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
time.monotonic = time.process_time

import numpy as np  # noqa: E402
from filelock import FileLock, Timeout  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

import pcaunet  # noqa: E402
from pcaunet.run import Run  # noqa: E402
from pcaunet.training.checkpoint import read_progress  # noqa: E402

LOSS = "training.loss"
ARMS = {
    "default": ("default", {}),
    "no_prior": ("default", {"prior": None}),
    "gunashekar2022": ("gunashekar2022", {}),
    "saha2020": ("saha2020", {}),
    "dice": ("default", {f"{LOSS}.kind": "cross_entropy", f"{LOSS}.lesion_weight": 1, f"{LOSS}.lesion_dice_weight": 1}),
    "cross_entropy": (
        "default",
        {f"{LOSS}.kind": "cross_entropy", f"{LOSS}.lesion_weight": 30, f"{LOSS}.lesion_dice_weight": 0},
    ),
    "focal": ("default", {f"{LOSS}.kind": "focal", f"{LOSS}.lesion_weight": 200, f"{LOSS}.lesion_dice_weight": 0}),
}
LOCATOR_SECONDS = 60


def planned(painted, out, preset):
    with FileLock(out / "planning.lock"):
        if not (out / preset / "plan.html").exists():
            pcaunet.plan_cohort(painted / "train.csv", out / preset, preset=preset, settings={"budget": "cpu"})
    return Run(out / preset)


def shared_locator(painted, out):
    run = planned(painted, out, "default")
    with FileLock(out / "locator.lock"):
        if not (out / "locator/model/fold_all/member.json").exists():
            variant = run.variant(out / "locator", run.plan().changed({"locator.time_share": 0.8}, ""))
            pcaunet.train_model(variant, folds="all", time=LOCATOR_SECONDS / 0.8)
    return out / "locator/model"


def run_arm(painted, folder, arm, seed, arguments):
    preset, settings = ARMS[arm]
    locator, run = shared_locator(painted, folder.parent), planned(painted, folder.parent, preset)
    variant = run.variant(folder, run.plan().changed(settings | {"seed": seed}, "An arm of the study."))
    pcaunet.train_model(variant, folds="all", time=arguments.seconds, locator=locator)
    cohort = painted / f"{arguments.on}.csv"
    pcaunet.predict_cohort(cohort, folder / arguments.on, [variant.model], masks_only=True)
    pcaunet.evaluate_predictions(folder / arguments.on, cohort, plots=False)


def report(folders, arguments):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for colour, arm in enumerate(arguments.arms):
        runs = [folder for (name, _), folder in folders.items() if name == arm]
        paths = [folder / arguments.on / "evaluation/metrics.json" for folder in runs]
        if not all(map(Path.exists, paths)):
            continue
        metrics = [json.loads(path.read_text()) for path in paths]
        progress = [read_progress(folder / "training/fold_all/main.safetensors") for folder in runs]
        print(f"{arm}: steps {[one.step for one in progress]}")
        for group, name in (("detection", "ap"), ("detection", "auroc"), ("detection", "pauc"), ("dice", "lesion")):
            figures = [one[group][name] for one in metrics]
            each = ", ".join(f"{one['value']:.3f} ({one['low']:.2f}-{one['high']:.2f})" for one in figures)
            print(f"  {group} {name}: mean {np.mean([one['value'] for one in figures]):.3f}; {each}")
        for number, one in enumerate(progress):
            points = [(epoch.seconds, epoch.dice.get("lesion", np.nan)) for epoch in one.epochs]
            axes.plot(*zip(*points, strict=True), ".-", color=f"C{colour}", label=None if number else arm)
    axes.set(xlabel="CPU seconds", ylabel="Soft lesion Dice on training patches", title="Simulated scans")
    axes.legend()
    figure.savefig(arguments.out / f"curves_{arguments.on}.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("painted", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("arms", nargs="+", choices=ARMS)
    parser.add_argument("--on", choices=["development", "test"], required=True)
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split(",")], default=[0])
    parser.add_argument("--seconds", type=float, default=100)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    arguments.out.mkdir(parents=True, exist_ok=True)
    folders = {(arm, seed): arguments.out / f"{arm}_{seed}" for seed in arguments.seeds for arm in arguments.arms}
    for (arm, seed), folder in folders.items():
        try:
            with FileLock(f"{folder}.lock", timeout=0):
                if not (folder / arguments.on / "evaluation/metrics.json").exists():
                    run_arm(arguments.painted, folder, arm, seed, arguments)
        except Timeout:
            continue
    report(folders, arguments)


if __name__ == "__main__":
    main()

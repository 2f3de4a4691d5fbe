"""The parts of side_by_side.py that time whole commands, start-up included."""

import shutil
from statistics import median

import numpy as np
import SimpleITK as sitk
from peers.bench import CPUS, HERE, OUR_COMMANDS, fresh, read_json
from scipy import ndimage

ALL_DATASET, TRAIN_DATASET = 1, 2
REPEATS = 3
"""Of our short commands, of which the median counts."""
TRIAL_SECONDS = 5
PREDICTED_SCANS = 15


def plan(bench):
    cohort, run = bench.manifest(bench.rows("all")), bench.folder / "run"
    ours = median(bench.ours("plan", "-i", cohort, "-o", fresh(run)) for _ in range(REPEATS))
    bench.nnunet_dataset(ALL_DATASET, "all")
    bench.rival("plan_and_preprocess", "-h")  # Brings its libraries into the file cache.
    rival = bench.rival("plan_and_preprocess", "-d", ALL_DATASET, "-c", "3d_fullres", "-np", CPUS, "-npfp", CPUS)
    return {"ours_seconds": ours, "rival_seconds": rival, "ratio": rival / ours}


def train_ours(bench):
    return _train_and_score(bench, bench.out / "run", bench.seconds)


def _train_and_score(bench, run, seconds):
    from pcaunet.training.checkpoint import read_progress

    def train():
        bench.ours("plan", "-i", bench.manifest(bench.rows("train")), "-o", fresh(run))
        return bench.ours("train", "-i", run, "--fold", "all", "--time", f"{seconds:g}s", "--device", "cpu")

    wall_seconds = bench.once(f"trained_{seconds:g}s", train)
    stages = {
        name: read_progress(run / "training" / "fold_all" / f"{name}.safetensors") for name in ("locator", "main")
    }
    predictions = bench.folder / f"validation_{seconds:g}s"
    _predict_ours(bench, run / "model", bench.rows("validation"), predictions, allowed=(0, 1))
    return {
        "budget_seconds": seconds,
        "seconds": wall_seconds,
        "steps": {name: stage.step for name, stage in stages.items()},
        "waiting_share": sum(one.waiting_seconds for one in stages.values())
        / sum(one.seconds for one in stages.values()),
        "dice": bench.dice(predictions),
    }


def train_rival(bench):
    script, result = HERE / "tuned_nnunet.py", bench.folder / "steps.json"

    def steps(job, seconds, workers, threads):
        wall = bench.run(bench.peers, script, job, TRAIN_DATASET, seconds, threads, result, nnUNet_n_proc_DA=workers)
        return read_json(result) | {"seconds": wall, "workers": workers, "threads": threads}

    def train():
        bench.nnunet_dataset(TRAIN_DATASET, "train")
        bench.run(bench.peers, script, "prepare", TRAIN_DATASET, CPUS)
        # How best to share the cores between augmentation and the network depends on the machine.
        half = max(CPUS // 2, 1)
        trials = [steps("try", TRIAL_SECONDS, *shares) for shares in sorted({(0, CPUS), (half, half), (half, CPUS)})]
        best = max(trials, key=lambda trial: trial["steps_per_second"])
        return steps("train", bench.seconds, best["workers"], best["threads"]) | {"trials": trials}

    trained = bench.once(f"trained_{bench.seconds:g}s", train)
    plain, largest = bench.folder / "validation", fresh(bench.folder / "validation_largest")
    _predict_rival(bench, bench.rows("validation"), plain, 0)
    for path in plain.glob("*.nii.gz"):
        _keep_largest_component(path, largest / path.name)
    dice = {"dice": bench.dice(plain), "dice_largest_component": bench.dice(largest)}
    return trained | dice | {"better_dice": max(one["mean"] for one in dice.values())}


def _keep_largest_component(source, target):
    image = sitk.ReadImage(source)
    regions, count = ndimage.label(sitk.GetArrayFromImage(image), np.ones((3, 3, 3)))
    if not count:
        shutil.copyfile(source, target)
        return
    kept = sitk.GetImageFromArray(np.uint8(regions == 1 + np.bincount(regions.ravel())[1:].argmax()))
    kept.CopyInformation(image)
    sitk.WriteImage(kept, target)


def time_to_dice(bench):
    rival, runs = bench.results["train_rival"], []
    for seconds in bench.budgets_seconds:
        runs.append(_train_and_score(bench, bench.folder / f"run_{seconds:g}s", seconds))
        if runs[-1]["dice"]["mean"] >= rival["better_dice"]:
            return {"runs": runs, "ratio": rival["seconds"] / runs[-1]["seconds"]}
    return {"runs": runs, "ratio": None}


def predict(bench):
    rows = [*bench.rows("validation"), *bench.rows("train")][: bench.most_cases or PREDICTED_SCANS]
    ours = median(_predict_ours(bench, bench.model, rows, bench.folder / "ours") for _ in range(REPEATS))
    # Without workers it does everything in one process.
    rival = {count: _predict_rival(bench, rows, bench.folder / "rival", count) for count in sorted({0, 1, CPUS})}
    best = min(rival.values())
    return {"scans": len(rows), "ours_seconds": ours, "rival_seconds": best, "by_workers": rival, "ratio": best / ours}


def _predict_ours(bench, model, rows, output, **options):
    cohort = bench.manifest(rows, ["t2w"])
    arguments = ["-i", cohort, "-o", fresh(output), "-m", model, "--masks-only", "--device", "cpu"]
    return bench.ours("predict", *arguments, **options)


def _predict_rival(bench, rows, output, workers):
    images = bench.nnunet_images(rows, bench.folder / "images")
    model = ["-d", TRAIN_DATASET, "-c", "3d_fullres", "-f", "all"]
    speed = ["-device", "cpu", "--disable_tta", "--disable_progress_bar", "-npp", workers, "-nps", workers]
    return bench.rival("predict", "-i", images, "-o", fresh(output), *model, *speed)


def show_help(bench):
    commands = sorted(OUR_COMMANDS.glob("pcaunet_*"))
    seconds = {path.name: median(bench.run(path, "--help") for _ in range(REPEATS)) for path in commands}
    return {"by_command": seconds, "slowest_seconds": max(seconds.values())}

"""The bundled model's figures: python benchmarks/anatomy.py DATA [--run RUN]

It scores the bundled model on the PROSTATEx studies, and times it. With RUN, a cross-validated anatomy run,
each fold predicts its validation scans instead: as they are, and changed as other protocols would change them.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from pcaunet import CaseError, Model, Predictor, find_cases
from pcaunet.cohort.labels import read_labels
from pcaunet.evaluation.overlap import measure_overlap
from pcaunet.reporting.summary import summarise_case
from pcaunet.run import Run
from pcaunet.scan import Labels

PICAI_IDS = {"ProstateX-0000": "11373_1001396", "ProstateX-0001": "10795_1000811"}


def off_centre(t2w, gland):
    """The scan ends 10 mm to the right of the gland and behind it, and goes on empty on the other sides."""
    (_, (_, back), (right, _)), (_, rows, columns) = t2w.grid.box_over(gland.box_grid().widened(10)), t2w.array.shape
    return t2w.resampled(t2w.grid.cropped([(0, len(t2w.array)), (back - rows, back), (right, right + columns)]))


def tight(t2w, gland):
    return t2w.cropped(t2w.grid.box_over(gland.box_grid().widened((25, 25, 0))))


def isotropic(t2w, _):
    """Thin slices with the noise and the flatter contrast of a 3D sequence."""
    fine = t2w.resampled(t2w.grid.with_spacing((0.9, 0.9, 0.9)))
    flat = np.maximum(fine.array, 0) ** 0.6
    noise = np.random.default_rng(0).normal(0, 0.15 * np.median(flat), (2, *flat.shape))
    return fine.with_array(np.hypot(flat + noise[0], noise[1]).astype(np.float32))


def coarse(t2w, _):
    return t2w.resampled(t2w.grid.with_spacing((1.5, 1.5, 5.0)))


def tilted(t2w, gland):
    motion, centre_mm = np.eye(4), gland.box_grid().centre_mm
    motion[:3, :3] = Rotation.from_euler("x", 25, degrees=True).as_matrix()
    motion[:3, 3] = centre_mm - motion[:3, :3] @ centre_mm
    return t2w.resampled(t2w.grid.moved(motion))


def shaded(t2w, _):
    return t2w.with_array(t2w.array * np.geomspace(1, 8, t2w.array.shape[1], dtype=np.float32)[:, None])


def dark_fat(t2w, gland):
    """Whatever outshines the gland is turned down, as a crude fat suppression."""
    limit = np.percentile(t2w.array[gland.resampled(t2w.grid, "nearest").array > 0], 90)
    return t2w.with_array(np.where(t2w.array > limit, np.maximum(3 * limit - 2 * t2w.array, limit / 4), t2w.array))


def no_prostate(t2w, gland):
    (_, _, (right, _)) = t2w.grid.box_over(gland.box_grid().widened(5))
    return t2w.cropped([(0, len(t2w.array)), (0, t2w.array.shape[1]), (0, max(right, 16))])


CHANGES = [off_centre, tight, isotropic, coarse, tilted, shaded, dark_fat, no_prostate]


def overlap(mask, reference):
    ours, theirs = mask.resampled(reference.grid).array >= 0.5, reference.array > 0
    return measure_overlap(reference.with_array(ours), reference.with_array(theirs)).dice


def scored(predictor, case, scan, labels):
    """Dice by class, and whether the case failed or was flagged for anything but its voxel size."""
    try:
        prediction = predictor.predict(scan)
    except CaseError:
        return dict.fromkeys(labels.by_class(), 0.0), True
    found = Labels(gland=prediction.gland, zones=prediction.zones).by_class()
    dice = {name: overlap(found[name], mask) for name, mask in labels.by_class().items()}
    flags = summarise_case(prediction, case, predictor).quality.flagged
    return dice, bool(prediction.warnings or any(not flag.startswith("t2w_") for flag in flags))


def cross_validate(run):
    model, cases, results = Model.load(run.folder), run.cases(), defaultdict(list)
    inference = model.plan.inference.model_copy(update={"precision": "float32"})
    in_float32 = model.plan.model_copy(update={"inference": inference})
    for member in model.members:
        predictor = Predictor(replace(model, members=(member,)))
        exact = Predictor(replace(model, members=(member,), plan=in_float32))
        for case in map(cases.get, run.splits().folds[int(member.record.fold)].validation):
            scan = predictor.load(case)
            labels, t2w = read_labels(case, scan.t2w.grid), scan.t2w.canonical()
            dice, flagged = scored(predictor, case, scan, labels)
            print(case.case_id, *(f"{name} {value:.3f}" for name, value in dice.items()), "flagged" * flagged)
            results["unchanged"].append((dice["gland"], flagged))
            dice, flagged = scored(exact, case, scan, labels)
            results["in float32"].append((dice["gland"], flagged))
            for change in CHANGES:
                changed = replace(scan, images={"t2w": change(t2w, labels.gland)})
                dice, flagged = scored(predictor, case, changed, Labels(gland=labels.gland))
                results[change.__name__].append((dice["gland"], flagged))
    for name, rows in results.items():
        dice, flagged = np.transpose(rows)
        print(
            f"{name:<12} mean {dice.mean():.4f}  lowest {dice.min():.3f}  flagged {flagged.sum():.0f} of {len(dice)}  "
            f"under 0.7 and not flagged {np.sum((dice < 0.7) & (flagged == 0))}"
        )


def other_hospital(data):
    predictor = Predictor()
    references = {case.case_id: case for case in find_cases(data / "picai_labels")}
    for case in find_cases(data / "dicom" / "prostatex"):
        scan = predictor.load(case)
        labels = read_labels(references[PICAI_IDS[case.case_id]], scan.t2w.grid)
        dice, flagged = scored(predictor, case, scan, replace(labels, lesion=None))
        both_zones = labels.zones.with_array(np.uint8(labels.zones.array > 0))
        dice["gland against both zones"] = scored(predictor, case, scan, Labels(gland=both_zones))[0]["gland"]
        dice["between the references"] = overlap(both_zones, labels.gland)
        print(case.case_id, *(f"{name} {value:.3f}" for name, value in dice.items()), "flagged" * flagged)


def speed(cohort, *flags):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        command = [Path(sys.executable).with_name("pcaunet_predict"), "-i", cohort, "-o", out, *flags]
        subprocess.run(command, check=True, capture_output=True)
        print(f"{cohort.name} {' '.join(flags)}: {time.perf_counter() - started:.1f} s for {len(find_cases(cohort))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Run.open)
    options = parser.parse_args()
    if options.run:
        cross_validate(options.run)
    else:
        other_hospital(options.data)
        speed(options.data / "promise12" / "all.csv", "--masks-only")
        speed(options.data / "dicom" / "prostatex", "--masks-only")
        speed(options.data / "dicom" / "prostatex", "--dicom", "seg", "rtstruct")

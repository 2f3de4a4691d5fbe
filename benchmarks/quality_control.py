"""Injects each kind of shift into scans that a model has not seen, and reports the share that is flagged.

    python benchmarks/quality_control.py MODEL COHORT [--cases N] [--seed N]

A scan is flagged when it gets any warning, or fails. Targets: at least 90% of shifted scans, at most 10% of unshifted.
"named" counts only the checks that name the injected shift. Spacings are shifted beyond the training cohort's 95th
percentile, since a spacing that the model was trained on is no shift.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from pcaunet import CaseError, Predictor, ReadOptions, find_cases
from pcaunet.geometry import Grid, Volume
from pcaunet.preprocessing.diffusion import Decay
from pcaunet.reporting.summary import summarise_case

GLAND_CHECKS = ("gland_", "member_agreement", "location", "failed")


def shifted_scans(scan, gland, predictor, rng):
    """Each kind's name, the checks that should name it, and the shifted scan."""
    spreads = predictor.models[0].card.cohort.spreads
    t2w = scan.t2w.canonical()
    x, y, z = t2w.grid.spacing_mm
    box = gland.box_grid().canonical()

    def changed(**images):
        return replace(scan, images={**scan.images, **images})

    def respaced(spacing_mm):
        return changed(t2w=t2w.resampled(t2w.grid.with_spacing(spacing_mm)))

    pixel_mm, slice_mm = (spreads[f"t2w_{name}_mm"].p95 * rng.uniform(1.4, 2) for name in ("in_plane", "slice"))
    yield "pixels 1.4-2x coarser", ("t2w_in_plane",), respaced((pixel_mm, pixel_mm, z))
    yield "slices 1.4-2x thicker", ("t2w_slice",), respaced((x, y, slice_mm))

    if {"adc", "hbv"} <= set(scan.images):
        adc, hbv = scan.images["adc"], scan.images["hbv"]
        usual_b, b_value = predictor.diffusion.high_b, float(rng.choice([800, 1000, 2000]))
        other = changed(hbv=Decay(adc.resampled(hbv.grid), hbv.array, scan.high_b or usual_b).at(b_value))
        yield "b = 800, 1000 or 2000, stated", ("high_b", "hbv_weighting"), replace(other, high_b=b_value)
        yield "b = 800, 1000 or 2000, unstated", ("hbv_weighting",), replace(other, high_b=None)
        factor = rng.uniform(1.2, 1.5) ** rng.choice([-1, 1])
        yield "ADC scaled by 1.2-1.5 or its inverse", ("adc_median",), changed(adc=adc.with_array(adc.array * factor))
        motion, direction = np.eye(4), rng.normal(size=3)
        motion[:3, 3] = direction / np.linalg.norm(direction) * rng.uniform(4, 12)
        moved = {name: Volume(scan.images[name].array, scan.images[name].grid.moved(motion)) for name in ("adc", "hbv")}
        yield "DWI moved 4-12 mm", ("diffusion_shift", "registration"), changed(**moved)

    around = t2w.grid.box_over(box)
    axis, end = rng.integers(3), rng.integers(2)
    kept = [[0, length] for length in t2w.array.shape]
    start, stop = around[axis]
    lost = round(rng.uniform(0.2, 0.5) * (stop - start))
    kept[axis][end] = stop - lost if end else start + lost
    yield "gland cut off by 20-50%", ("gland_at_edge",), changed(t2w=t2w.cropped(kept))

    # The same voxels in the same place, with the anatomy squeezed to a third from front to back.
    squeezed = t2w.grid.centred(t2w.grid.centre_mm, t2w.grid.size_xyz, (x, y / 3, z))
    onto = {name: image.resampled(t2w.grid) for name, image in scan.images.items()}
    images = {
        name: Volume(image.array, squeezed).resampled(scan.images[name].grid, fill=float(np.median(image.array)))
        for name, image in onto.items()
    }
    yield "gland squeezed to a third", GLAND_CHECKS, changed(**images)

    yield (
        "no prostate in view",
        GLAND_CHECKS,
        changed(**{name: without(image, box) for name, image in scan.images.items()}),
    )


def without(image: Volume, gland_box: Grid) -> Volume:
    """The wider part beside the gland, mirrored until it fills the same grid: real tissue, and no prostate."""
    image = image.canonical()
    start, stop = image.grid.box_over(gland_box.widened(5))[2]
    width = image.array.shape[2]
    beside = image.array[..., :start] if start > width - stop else image.array[..., stop:][..., ::-1]
    return image.with_array(np.pad(beside, [(0, 0), (0, 0), (0, width - beside.shape[2])], "symmetric"))


def flags_of(predictor, case, scan):
    try:
        prediction = predictor.predict(scan)
    except CaseError:
        return None, ["failed"]
    summary = summarise_case(prediction, case, predictor)
    others = ["location"] * bool(prediction.warnings) + ["reading"] * bool(scan.warnings)
    others += ["registration"] * (prediction.scan.warnings != scan.warnings)
    return prediction, [*summary.quality.flagged, *others]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model)
    results = defaultdict(list)
    cases = find_cases(arguments.cohort, ReadOptions())[: arguments.cases]
    for number, case in enumerate(cases):
        scan = predictor.load(case)
        if predictor.has_seen(scan):
            raise SystemExit(f"the model was trained on case {case.case_id}; give it unseen cases")
        prediction, flags = flags_of(predictor, case, scan)
        results["unshifted"].append((flags, False))
        rng = np.random.default_rng([arguments.seed, number])
        for kind, checks, shifted in shifted_scans(scan, prediction.gland, predictor, rng) if prediction else ():
            flags = flags_of(predictor, case, shifted)[1]
            results[kind].append((flags, any(flag.startswith(checks) for flag in flags)))
    results["all shifted"] = [result for kind, found in results.items() if kind != "unshifted" for result in found]

    print(f"{len(cases)} {'SIMULATED' if any(case.simulated for case in cases) else 'real'} cases")
    for kind, found in results.items():
        flagged, named = sum(bool(flags) for flags, _ in found), sum(named for _, named in found)
        commonest = Counter(flag for flags, _ in found for flag in flags).most_common(3)
        print(
            f"{kind:38} flagged {flagged:3}/{len(found):<3} {flagged / len(found):4.0%}  named {named:3}  "
            + ", ".join(f"{flag} {count}" for flag, count in commonest)
        )


if __name__ == "__main__":
    main()

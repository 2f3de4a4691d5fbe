"""Does aligning the prior to each gland help? On the real PI-CAI labels, in five folds by patient.

The score is the AUROC with which the prior ranks lesion voxels above the gland's other voxels, averaged over the
held-out positive cases. The unaligned prior is built and applied around the image's centre, at a fixed size.

    python benchmarks/prior.py DATA [--cases N] [--picture FILE.png]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from picai_anatomy import read_mask, studies
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from pcaunet.geometry import Grid, Volume
from pcaunet.parallel import in_threads
from pcaunet.preprocessing.prior import Prior
from pcaunet.reporting.prior_picture import save_prior_picture
from pcaunet.scan import Labels

MUS = (0.0, 0.01, 0.33)
SPACING_MM = (0.78, 0.78, 3.0)


def load(data: Path, case_id: str) -> tuple[Labels, Volume]:
    """The labels on a crop, and a cube at the image's centre that stands in for the gland when nothing is aligned."""
    gland = read_mask(data, "gland", case_id).canonical()
    tight = gland.grid.cropped(gland.bounding_box())
    crop = tight.centred(tight.centre_mm, np.ceil(np.add(tight.extent_mm, 24) / SPACING_MM), SPACING_MM)
    zones, lesion = (read_mask(data, kind, case_id).resampled(crop, "nearest") for kind in ("zones", "lesion"))
    labels = Labels(gland=gland.resampled(crop, "nearest"), zones=zones, lesion=lesion.with_array(lesion.array > 0))
    cube = Grid((1, 1, 1), (54.0, 54.0, 54.0), gland.grid.centre_mm)
    return labels, Volume(np.ones((1, 1, 1), np.uint8), cube)


def pooled(priors: list[Prior]) -> Prior:
    """With every label known a prior is a plain mean, so those of several folds combine exactly."""
    counts = [prior.lesion_cases for prior in priors]
    mean = np.average([prior.probability for prior in priors], axis=0, weights=counts)
    return Prior(mean.astype(np.float32), priors[0].mu, sum(counts), sum(counts), float(mean.max()))


def held_out_aurocs(cases: list[Labels], guides: list[Volume], folds: list, mu: float) -> tuple[np.ndarray, Prior]:
    parts = [Prior.build((replace(cases[i], gland=guides[i]) for i in fold), mu) for fold in folds]
    aurocs = []
    for fold, own in zip(folds, parts, strict=True):
        prior = pooled([part for part in parts if part is not own])
        for i in fold:
            inside = cases[i].gland.array > 0
            if (truth := cases[i].lesion.array[inside]).any():
                aurocs.append(roc_auc_score(truth, prior.aligned(guides[i], cases[i].gland.grid).array[inside]))
    return np.array(aurocs), pooled(parts)


def with_interval(values: np.ndarray) -> str:
    low, high = bootstrap([values], np.mean, n_resamples=1000, rng=0).confidence_interval
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", type=int, help="only the first N studies")
    parser.add_argument("--picture", type=Path, help="where to draw the aligned prior of all studies at μ = 0.01")
    arguments = parser.parse_args()
    rows = studies(arguments.data)[: arguments.cases]
    cases, cubes = zip(*in_threads(lambda row: load(arguments.data, row["case_id"]), rows, "reading"), strict=True)
    folds = [held_out for _, held_out in GroupKFold(5).split(rows, groups=[row["patient_id"] for row in rows])]
    print(f"{len(rows)} studies; mean voxel AUROC (95% interval)")
    print("| μ | positives | aligned | unaligned | difference | asymmetry |\n|---|---|---|---|---|---|")
    for mu in MUS:
        aligned, prior = held_out_aurocs(cases, [case.gland for case in cases], folds, mu)
        unaligned, _ = held_out_aurocs(cases, cubes, folds, mu)
        scores = " | ".join(map(with_interval, (aligned, unaligned, aligned - unaligned)))
        print(f"| {mu:g} | {len(aligned)} | {scores} | {prior.asymmetry:+.3f} |", flush=True)
        if arguments.picture and mu == 0.01:
            save_prior_picture(prior, arguments.picture, simulated=False)


if __name__ == "__main__":
    main()

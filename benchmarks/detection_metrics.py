"""AP, AUROC and run time beside picai_eval's, on PI-CAI's model-labelled lesions against its experts'.

    python benchmarks/detection_metrics.py DATA [--cases 150]

The model-labelled maps are binary, so each candidate gets a seeded score. They are empty on every negative, which would
make the AUROC trivial, so half of the cases get a seeded false positive too.
Both tools read the same files on one thread.
picai_eval compares arrays, so the labels are laid on by index, and cases whose sizes differ are left out.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import picai_eval
import SimpleITK as sitk
from scipy import ndimage

from pcaunet.cohort.case import ReadOptions, Source
from pcaunet.cohort.images import read_grid, write_image
from pcaunet.evaluation.evaluate import evaluate_predictions
from pcaunet.evaluation.scoring import summarise
from pcaunet.geometry import Volume
from pcaunet.tables import write_table


def write_scored_map(binary: Path, path: Path, random: np.random.Generator) -> None:
    volume = Volume.from_sitk(sitk.ReadImage(binary))
    scored = volume.with_array(np.zeros(volume.array.shape, np.float32))
    if box := volume.bounding_box():
        numbers, count = ndimage.label(volume.cropped(box).array, np.ones((3, 3, 3)))
        scored.cropped(box).array[:] = np.append(0, random.uniform(0.01, 1, count))[numbers]
    if random.random() < 0.5:
        scored.array[0, :8, :8] = random.uniform(0.01, 0.8)
    write_image(scored, path)


def timed(name: str, function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {cpu:.1f} s of CPU, {wall:.1f} s by the clock", flush=True)
    return result, cpu


def peer_figures(maps: list[Path], references: list[Path]) -> tuple[float, float]:
    metrics = picai_eval.evaluate(maps, references, num_parallel_calls=1)
    return metrics.auroc, metrics.AP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds picai_labels")
    parser.add_argument("--cases", type=int, default=1500)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    labels = arguments.data.resolve() / "picai_labels"
    listed = sorted((labels / "lesion").glob("*.nii.gz"))[: arguments.cases]
    references = [
        path
        for path in listed
        if len({read_grid(Source(path=labels / kind / path.name)).size_xyz for kind in ("lesion", "lesion_ai")}) == 1
    ]
    print(f"{len(references)} of {len(listed)} cases", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, cohort, random = Path(scratch) / "maps", Path(scratch) / "cohort.csv", np.random.default_rng(0)
        for path in references:
            write_scored_map(labels / "lesion_ai" / path.name, folder / path.name, random)
        rows = [{"case_id": path.name[:13], "patient_id": path.name[:5], "lesion": path} for path in references]
        write_table(cohort, rows, list(rows[0]))
        result, our_cpu = timed(
            "pcaunet, with surface distances, intervals and plots",
            lambda: evaluate_predictions(folder, cohort, options=ReadOptions(labels_by="index")),
        )
        timed("  of which 1,000 bootstraps", lambda: summarise(result.scores).figures)
        maps = [folder / path.name for path in references]
        peer, peer_cpu = timed("picai_eval, values only", lambda: peer_figures(maps, references))
    print(f"{peer_cpu / our_cpu:.1f} times faster; {len(result.failures)} failed; {result.metrics['counts']}")
    for name, theirs in zip(("auroc", "ap"), peer, strict=True):
        ours = result.figures["detection"][name]["value"]
        print(f"{name}: {ours:.12f} against {theirs:.12f}, {abs(ours - theirs):.1e} apart")


if __name__ == "__main__":
    main()

"""How well known shifts of the diffusion images are recovered, and whether aligned pairs stay put.

    python benchmarks/registration.py DATA

Shifts have random directions and lengths up to 6 mm. They are put into the header, or into the voxels by linear
interpolation. The error is the largest distance, over the corners of the gland's box, from the unshifted result.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from pcaunet.cohort.case import Source
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_image
from pcaunet.geometry import Array, Grid, Volume, as_vector
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.loading import load_scan
from pcaunet.preprocessing.registration import align_diffusion
from pcaunet.scan import CHANNELS, Scan
from pcaunet.simulation.cohort import simulate_case
from pcaunet.simulation.gland import EASY

PICAI_IDS = {"ProstateX-0000": "11373_1001396", "ProstateX-0001": "10795_1000811"}


def shifted(scan: Scan, shift_mm: Array, in_voxels: bool) -> Scan:
    images = dict(scan.images)
    for channel in ("adc", "hbv"):
        grid = images[channel].grid
        moved = Volume(images[channel].array, replace(grid, origin_mm=as_vector(grid.origin_mm + shift_mm)))
        images[channel] = moved.resampled(grid) if in_voxels else moved
    return replace(scan, images=images)


def displaced_mm(scan: Scan, box: Grid, points_mm: Array) -> Array:
    """Where registration takes the points."""
    return align_diffusion(scan, box).images["adc"].grid.position_mm(scan.images["adc"].grid.index_zyx(points_mm))


def report(name: str, scan: Scan, box: Grid, count: int) -> None:
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(count, 3))
    shifts_mm = directions * (rng.uniform(0, 6, count) / np.linalg.norm(directions, axis=1))[:, None]
    once = align_diffusion(scan, box)
    moves = [np.linalg.norm(one.diffusion_shift_mm) for one in (once, align_diffusion(once, box))]
    print(f"{name}: moved by {moves[0]:.2f} mm as it is, and by {moves[1]:.2f} mm once aligned")
    expected_mm = displaced_mm(scan, box, box.corners_mm)
    for in_voxels in (False, True):
        scans, start = [shifted(scan, shift_mm, in_voxels) for shift_mm in shifts_mm], time.process_time()
        found_mm = [displaced_mm(one, box, box.corners_mm + mm) for one, mm in zip(scans, shifts_mm, strict=True)]
        errors_mm = np.linalg.norm(found_mm - expected_mm, axis=2).max(1)
        print(
            f"  shifts in the {'voxels' if in_voxels else 'header'}: {np.sum(errors_mm <= 1)} of {count} within 1 mm, "
            f"median {np.median(errors_mm):.2f}, worst {errors_mm.max():.2f} mm "
            f"(at a shift of {np.linalg.norm(shifts_mm[errors_mm.argmax()]):.1f} mm); "
            f"{(time.process_time() - start) / count:.3f} s of CPU each"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shifts", type=int, default=50)
    parser.add_argument("--simulated", type=int, default=20)
    arguments = parser.parse_args()
    for case in find_cases(arguments.data / "dicom" / "prostatex"):
        path = next((arguments.data / "picai_labels" / "gland").glob(f"{PICAI_IDS[case.case_id]}*"))
        box = read_image(Source(path=path))[0].box_grid()
        report(case.case_id, load_scan(case, CHANNELS, DiffusionPlan()), box, arguments.shifts)
    still = replace(EASY, motion_mm=0.0)
    cases = (simulate_case([1000, index], difficulty=still) for index in range(arguments.simulated))
    moved = sum(any(align_diffusion(scan, labels.gland.box_grid()).diffusion_shift_mm) for scan, labels in cases)
    print(f"simulated aligned pairs that were moved: {moved} of {arguments.simulated}")


if __name__ == "__main__":
    main()

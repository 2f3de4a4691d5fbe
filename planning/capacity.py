"""How large the networks are and how long they train: by the budget, and by how much data there is."""

from dataclasses import dataclass

import numpy as np

from pcaunet.errors import PcaunetError
from pcaunet.fingerprint import CohortSummary
from pcaunet.planning.decisions import Decisions
from pcaunet.planning.topology import derive_kernels, derive_strides


@dataclass(frozen=True, kw_only=True)
class Capacity:
    widths: tuple[int, ...]
    """By level; deeper levels repeat the last."""
    finest_mm: float
    smallest_map: int
    decoder_convolutions: int
    batch_voxels: int
    steps: int


def _main_capacity(budget: str, cases: int) -> Capacity:
    widths: tuple[int, ...]
    if budget == "cpu":
        widths = (16, 24, 48, 64) if cases < 500 else (24, 32, 64, 96)
        steps = int(np.clip(cases * 250, 5_000, 50_000))
        return Capacity(
            widths=widths, finest_mm=1.2, smallest_map=4, decoder_convolutions=1, batch_voxels=2**17, steps=steps
        )
    # From 500 cases on, it matches nnU-Net on PI-CAI: 250,000 steps of two 320×320×16 patches, 45 million weights.
    widths = (32, 64, 128, 256, 320) if cases < 500 else (56, 112, 224, 416, 560)
    batch_voxels = int(2 * 320 * 320 * 16 * np.clip(cases / 500, 1 / 6, 1))
    steps = int(np.clip(cases * 500, 25_000, 250_000))
    return Capacity(
        widths=widths, finest_mm=0, smallest_map=4, decoder_convolutions=2, batch_voxels=batch_voxels, steps=steps
    )


def size_main_stage(cohort: CohortSummary, decisions: Decisions) -> None:
    budget = decisions.values["budget"]
    # Patch centres take turns among the classes, so a batch holds one of each.
    kinds = 1 + len({"gland", "lesion"} & set(decisions.values["classes"]))
    if budget == "gpu":
        decisions.decide("training.compile", True, "Compiling takes a minute or so, and this schedule takes hours.")
    _size_stage(
        "", _main_capacity(budget, cohort.cases), kinds, f"a {budget} budget and {cohort.cases} cases", decisions
    )


def size_locator(cohort: CohortSummary, decisions: Decisions) -> None:
    budget, glands = decisions.values["budget"], cohort.labelled["gland"]
    on_cpu = budget == "cpu"
    decisions.decide("locator.spacing_mm", (2.0, 2.0, 3.0), "Coarse enough to search the whole field of view at once.")
    decisions.decide("locator.patch_size", (48, 48, 24), "Holds a large gland with the bones and organs around it.")
    decisions.decide("locator.keep_patch_inside", True, "The patch is nearly as large as the scan.")
    capacity = Capacity(
        widths=(16, 24, 48, 64) if on_cpu else (32, 64, 128, 256),
        finest_mm=2.5 if on_cpu else 0,
        smallest_map=3,
        decoder_convolutions=1 if on_cpu else 2,
        batch_voxels=(2 if on_cpu else 8) * 48 * 48 * 24,
        steps=int(np.clip(glands * 150, 2_500, 10_000 if on_cpu else 25_000)),
    )
    _size_stage("locator.", capacity, 2, f"a {budget} budget and {glands} glands", decisions)
    if "lesion" in decisions.values["classes"]:
        decisions.decide("locator.time_share", 0.25, "Lesions are the harder task, and the main network's alone.")
    else:
        decisions.decide("locator.time_share", 0.5, "Both networks outline the gland.")


def _size_stage(prefix: str, capacity: Capacity, least_batch: int, basis: str, decisions: Decisions) -> None:
    spacing_mm, patch_size = (decisions.values[prefix + key] for key in ("spacing_mm", "patch_size"))
    strides = derive_strides(spacing_mm, patch_size, capacity.finest_mm, capacity.smallest_map)
    if len(strides) < 2:
        strides = derive_strides(spacing_mm, patch_size, 0, 2)
    strides = decisions.decide(
        f"{prefix}network.strides",
        strides[: len(decisions.values.get(f"{prefix}network.widths", strides))],
        f"The finest axes are halved first, down to {capacity.smallest_map} voxels."
        + " The first level is already halved in-plane, for a quarter of the work." * (max(strides[0]) > 1),
    )
    if len(strides) < 2:
        raise PcaunetError(f"{prefix}patch_size {list(patch_size)} cannot be halved. Use multiples of 8 in x and y.")
    decisions.decide(
        f"{prefix}network.kernels",
        derive_kernels(spacing_mm, strides, flat_first=max(strides[0]) > 1),
        "In-plane while slices are about twice as thick as pixels, and on a halved first level, the costliest.",
    )
    # A network that starts at full resolution on a CPU gets a narrow level in front of the usual ones.
    ladder = (8,) * (capacity.finest_mm > 0 and max(strides[0]) == 1) + capacity.widths
    widths = tuple(ladder[min(level, len(ladder) - 1)] for level in range(len(strides)))
    decisions.decide(f"{prefix}network.widths", widths, f"For {basis}.")
    decisions.decide(f"{prefix}network.decoder_convolutions", capacity.decoder_convolutions, f"For {basis}.")
    batch_size = max(least_batch, -(-capacity.batch_voxels // int(np.prod(patch_size))))
    decisions.decide(f"{prefix}training.batch_size", batch_size, f"For {basis}, and a patch of each class at least.")
    on_cpu = decisions.values["budget"] == "cpu"
    per_epoch = decisions.decide(f"{prefix}training.steps_per_epoch", 50 if on_cpu else 250, "The unit of --epochs.")
    epochs = -(-capacity.steps // per_epoch)
    decisions.decide(f"{prefix}training.epochs", epochs, f"{capacity.steps:,} steps, for {basis}.")

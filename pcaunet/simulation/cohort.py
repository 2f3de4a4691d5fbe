"""Simulated cases, in memory or as a cohort on disk."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pcaunet.cohort.images import write_image
from pcaunet.errors import PcaunetError
from pcaunet.files import write_json
from pcaunet.parallel import in_threads
from pcaunet.scan import CHANNELS, Labels, Scan
from pcaunet.simulation.anatomy import random_anatomy, random_grid
from pcaunet.simulation.gland import EASY, Difficulty
from pcaunet.simulation.scanner import paint
from pcaunet.tables import write_table

_MASKS = ("gland", "zones", "lesion")
COLUMNS = ("case_id", "patient_id", *CHANNELS, *_MASKS, "cspca", "psa", "simulated")


def simulate_case(
    seed: int | Sequence[int],
    *,
    positive: bool = True,
    small: bool = False,
    difficulty: Difficulty = EASY,
    case_id: str = "simulated",
) -> tuple[Scan, Labels]:
    """`small` gives 40×40×16 voxels of 2×2×4 mm, for tests."""
    rng = np.random.default_rng(seed)
    labels = random_anatomy(rng, random_grid(rng, small), positive)
    return paint(case_id, labels, rng, difficulty), labels


def simulate_cohort(folder: Path, *, train: int, test: int, seed: int = 0, small: bool = False) -> tuple[Path, Path]:
    """Writes train.csv, test.csv and their cases. Every third case is negative; none depends on the counts."""
    if min(train, test, seed) < 0:
        raise PcaunetError(f"cannot simulate {train} + {test} cases with seed {seed}. Use numbers of 0 or more.")

    def write(split: str, index: int) -> dict[str, Any]:
        case_id, case_seed = f"sim_{split}_{index:03d}", [seed, int(split == "test"), index]

        def make() -> tuple[Scan, Labels, dict[str, Any]]:
            scan, labels = simulate_case(case_seed, positive=index % 3 != 2, small=small, case_id=case_id)
            return scan, labels, {"patient_id": case_id, "psa": _psa(labels, np.random.default_rng([*case_seed, 1]))}

        return write_case(folder, case_id, {"seed": seed, "small": small}, make)

    for split, count in (("train", train), ("test", test)):
        rows = in_threads(partial(write, split), range(count), f"simulating {split} cases")
        write_table(folder / f"{split}.csv", rows, COLUMNS)
    return folder / "train.csv", folder / "test.csv"


def write_case(
    folder: Path, case_id: str, recipe: dict[str, Any], make: Callable[[], tuple[Scan, Labels, dict[str, Any]]]
) -> dict[str, Any]:
    """The case's manifest row. `make` gives the case and further cells, and runs unless this recipe's files exist."""
    files = {name: f"{case_id}/{name}.nii.gz" for name in (*CHANNELS, *_MASKS)}
    receipt = folder / case_id / "simulation.json"
    if receipt.exists() and all((folder / file).exists() for file in files.values()):
        done = json.loads(receipt.read_bytes())
        if done["recipe"] == recipe:
            return done["row"]
    receipt.unlink(missing_ok=True)
    scan, labels, cells = make()
    for channel, image in scan.images.items():
        write_image(image.with_array(image.array.astype(np.int16)), folder / files[channel])
    for name in _MASKS:
        write_image(getattr(labels, name), folder / files[name])
    positive = labels.lesion is not None and labels.lesion.array.any()
    row = {"case_id": case_id, **files, "cspca": int(positive), "simulated": 1, **cells}
    write_json(receipt, {"recipe": recipe, "row": row})
    return row


def _psa(labels: Labels, rng: np.random.Generator) -> float:
    """In ng/mL. A millilitre of cancer leaks far more than one of benign gland."""
    gland_ml, lesion_ml = (mask.volume_ml if mask else 0.0 for mask in (labels.gland, labels.lesion))
    return round((0.11 * gland_ml + 2 * lesion_ml) * rng.lognormal(0, 0.3), 1)

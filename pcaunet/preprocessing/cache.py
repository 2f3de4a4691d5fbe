"""Training cases, preprocessed once and kept memory-mapped. An entry is keyed by its input files and by the plan."""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pcaunet import __version__
from pcaunet.cohort.case import Case
from pcaunet.cohort.labels import read_labels
from pcaunet.documents import Document
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.files import content_hash
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.parallel import in_threads
from pcaunet.plan import Plan
from pcaunet.preprocessing.inputs import crop_box, lattice, locator_image, main_images
from pcaunet.preprocessing.intensities import sample_of
from pcaunet.preprocessing.loading import load_scan
from pcaunet.preprocessing.registration import align_diffusion
from pcaunet.preprocessing.stacks import FULL, Stack
from pcaunet.scan import Channel, Labels, Scan

_SLACK_MM = 12.0
"""Kept beyond the crop, for a located gland that is off and for patches that are turned or enlarged."""
_CENTRES = 2000


class CachedStage(Document):
    images: Stack
    targets: Stack
    centres: dict[str, Path]
    """For each of gland and lesion that the case has, a file of z, y, x indices in it."""


class CachedCase(Document):
    scan_hash: str
    content_hash: str
    """Of all that training reads, so a copied or touched input file does not count as a new one."""
    moments: dict[Channel, tuple[float, float]]
    """Each channel's mean and mean square around the gland."""
    main: CachedStage
    locator: CachedStage | None
    stand_ins: Stack | None = None
    """The bundled model's gland or zones, on the main grid, where the case lacks its own. They are never targets."""

    @property
    def labels(self) -> list[Stack]:
        """Its own, and any stand-ins."""
        return [stack for stack in (self.main.targets, self.stand_ins) if stack]

    def is_whole(self) -> bool:
        stages = [stage for stage in (self.main, self.locator) if stage]
        stacks = [self.stand_ins, *(stack for stage in stages for stack in (stage.images, stage.targets))]
        return all(stack.is_whole() for stack in stacks if stack) and all(
            path.exists() for stage in stages for path in stage.centres.values()
        )


def input_key(case: Case, *settings: object) -> str:
    """Changes with the case's files, with the settings, and with the release that reads them."""
    stats = [path.stat() for path in (*case.image_files(), *case.label_files()) if path.exists()]
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return content_hash([case.model_dump(), stamps, settings, __version__])


def with_lesion_values(case: Case, values: Sequence[int] | None) -> Case:
    return case.model_copy(update={"options": case.options.model_copy(update={"lesion_values": values})})


def fill_cache(
    cases: Sequence[Case], plan: Plan, folder: Path, outline: Callable[[Scan], Labels]
) -> dict[str, CachedCase]:
    """Builds the entries that are missing, stale or damaged. `outline` gives stand-ins for missing anatomy."""
    folder = folder.resolve()
    keys = {"channels", "spacing_mm", "normalisation", "lesion_values", "diffusion", "crop", "bundled_anatomy"}
    settings = (plan.model_dump(include=keys), plan.locator and plan.locator.spacing_mm, folder)
    entries = [(case, folder / input_key(case, *settings)) for case in cases]

    def fetch(entry: tuple[Case, Path]) -> CachedCase:
        case, place = entry
        if (cached := CachedCase.load_if_whole(place / "entry.json")) and cached.is_whole():
            return cached
        try:
            cached = _build(with_lesion_values(case, plan.lesion_values), plan, place, outline)
        except CaseError as error:
            moved = " If the cohort has moved, run pcaunet_plan again; checkpoints stay valid."
            missing = error.file is not None and not error.file.exists()
            raise PcaunetError(error.describe(case.case_id) + moved * missing) from None
        cached.save(place / "entry.json")
        return cached

    cached = list(in_threads(fetch, entries, "preprocessing"))
    return {case.case_id: entry for case, entry in zip(cases, cached, strict=True)}


def prune_cache(needed: Mapping[str, CachedCase], folder: Path) -> None:
    """Only while no trainer reads it."""
    for stale in set(folder.resolve().glob("*")) - {case.main.images.path.parents[1] for case in needed.values()}:
        shutil.rmtree(stale, ignore_errors=True)


def _build(case: Case, plan: Plan, folder: Path, outline: Callable[[Scan], Labels]) -> CachedCase:
    scan = load_scan(case, plan.channels, plan.diffusion)
    labels = read_labels(case, scan.t2w.grid)
    masks = labels.by_class()
    outlined = Labels() if labels.zones else outline(scan)
    box = found.box_grid() if (found := labels.gland or outlined.gland) else None
    if plan.diffusion.register_to_t2w:
        scan = align_diffusion(scan, box or scan.middle_box)

    whole = lattice(scan, plan)
    kept = whole.cropped(crop_box(whole, box, plan, _SLACK_MM))
    lesion_box = labels.lesion.box_grid() if labels.lesion else None
    grid = whole.covering([kept, lesion_box or kept])
    images = main_images(scan, plan, grid)
    main = write_stage(folder / "main", images, masks, grid)
    missing = {name: _fractions(mask, grid) for name, mask in outlined.by_class().items() if name not in masks}

    locator = None
    if plan.locator:
        image, coarse_grid = locator_image(scan, plan.locator)
        gland = {"gland": labels.gland} if labels.gland else {}
        locator = write_stage(folder / "locator", {"t2w": image[0]}, gland, coarse_grid)

    around = grid.box_over((box or scan.middle_box).widened(plan.crop.margin_mm))
    samples = {name: sample_of(Volume(images[name], grid).cropped(around).array) for name in plan.channels}
    digest = hashlib.sha256(" ".join(masks).encode())
    for stack in (main.images, main.targets):
        digest.update(stack.array.tobytes())
    return CachedCase(
        scan_hash=scan.scan_hash,
        content_hash=digest.hexdigest()[:16],
        moments={name: (values.mean(), (values**2).mean()) for name, values in samples.items() if values.size},
        main=main,
        locator=locator,
        stand_ins=Stack.write(folder / "stand_ins.npy", missing, grid, np.uint8) if missing else None,
    )


def _fractions(mask: Volume, grid: Grid) -> Array:
    """They keep the outline's position within a voxel, which a coarse network can learn."""
    return np.rint(mask.resampled(grid).array * FULL)


def write_stage(folder: Path, images: dict[str, Array], masks: dict[str, Volume], grid: Grid) -> CachedStage:
    targets = {name: _fractions(mask, grid) for name, mask in masks.items()}
    benign = np.maximum(targets["gland"] - targets.get("lesion", 0), 0) if "gland" in targets else None
    centres = {}
    for name, fractions in (("gland", benign), ("lesion", targets.get("lesion"))):
        if fractions is not None and fractions.any():
            inside = np.flatnonzero(fractions > fractions.max() / 2)
            chosen = np.random.default_rng(0).choice(inside, min(len(inside), _CENTRES), replace=False)
            centres[name] = folder / f"{name}_centres.npy"
            Stack.save_array(centres[name], np.transpose(np.unravel_index(chosen, grid.shape_zyx)).astype(np.int16))
    return CachedStage(
        images=Stack.write(folder / "images.npy", images, grid, np.float16),
        targets=Stack.write(folder / "targets.npy", targets, grid, np.uint8),
        centres=centres,
    )

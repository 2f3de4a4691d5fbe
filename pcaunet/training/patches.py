"""Drawing training batches. A batch depends on the seed and the step alone, so a resumed run sees the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pcaunet.geometry import Array, Box
from pcaunet.plan import ClassName, StagePlan
from pcaunet.preprocessing.cache import CachedStage
from pcaunet.preprocessing.intensities import Scaling
from pcaunet.preprocessing.stacks import FULL, Stack, mapped
from pcaunet.training.appearance import vary_intensities
from pcaunet.training.warp import Reader, Warp

BACKGROUND = "background"
_OPEN_FILES = 192
_ZONED_SHARE = 1 / 3
"""Of the gland's patches, kept for the cases with zones, which may be few."""
_HOST = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class TrainingCase:
    stage: CachedStage
    crop: Box
    """The part of the images that prediction would see."""
    scaling: Scaling | None = None
    context: Stack | None = None
    """The guide and the prior."""


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    known: Tensor


class Patches:
    def __init__(
        self,
        cases: Sequence[TrainingCase],
        stage: StagePlan,
        classes: Sequence[ClassName],
        seed: Sequence[int],
        rank: int = 0,
        ranks: int = 1,
        device: torch.device = _HOST,
    ) -> None:
        self.cases, self.stage, self.classes, self.seed, self.device = cases, stage, classes, seed, device
        having = {name: [case for case in cases if name in case.stage.centres] for name in ("gland", "lesion")}
        self.cases_by_class = {BACKGROUND: list(cases)} | {name: found for name, found in having.items() if found}
        self._zoned = [case for case in having["gland"] if "pz" in classes and "pz" in case.stage.targets.names]
        share = -(-stage.training.batch_size // ranks)
        self._slots, self._batch_size = range(rank * share, (rank + 1) * share), share * ranks
        self._mapped = lru_cache(_OPEN_FILES)(mapped)

    def __getitem__(self, step: int) -> Batch:
        patches = []
        for slot in self._slots:
            number = step * self._batch_size + slot
            random = np.random.default_rng([*self.seed, number])
            np.random.seed(random.integers(2**32))  # noqa: NPY002 (batchgenerators draws from it)
            patches.append(self._patch(*self.draw_centre(number, random), random))
        return Batch(*(torch.stack(parts) for parts in zip(*patches, strict=True)))

    def draw_centre(self, number: int, random: Generator) -> tuple[TrainingCase, Array]:
        """The class, then a case that has it, then a voxel. Drawing the case first would starve rare lesions."""
        if self.stage.sampling == "centre":
            case = self.cases[int(random.integers(len(self.cases)))]
            return case, np.sum(case.crop, 1) // 2
        # Classes take turns, which steadies each batch's statistics.
        name = list(self.cases_by_class)[number % len(self.cases_by_class)]
        zoned = name == "gland" and self._zoned and random.random() < _ZONED_SHARE
        among = self._zoned if zoned else self.cases_by_class[name]
        case = among[random.integers(len(among))]
        if name != BACKGROUND:
            return case, random.choice(self._mapped(case.stage.centres[name]))
        start, stop = np.transpose(case.crop)
        candidates = random.integers(start, stop, (32, 3))
        labelled = self._mapped(case.stage.targets.path)[(slice(None), *candidates.T)].max(0, initial=0)
        return case, candidates[np.argmin(labelled > FULL // 2)]

    def _patch(self, case: TrainingCase, centre_zyx: Array, random: Generator) -> Batch:
        grid, plan = case.stage.images.grid, self.stage.training.augmentation
        if self.stage.keep_patch_inside:
            half, shape = np.array(self.stage.patch_size[::-1]) * 0.4, np.array(grid.shape_zyx)
            centre_zyx = np.clip(centre_zyx, np.minimum(half, shape - half), np.maximum(half, shape - half))
        centre_mm = grid.position_mm(centre_zyx)
        warp = Warp.draw(self.stage, random)
        read = Reader(warp, grid, centre_mm, self.device)
        inside = read.inside(plan.truncation, random)

        images = read(self._mapped(case.stage.images.path), case.scaling)
        inputs = [
            vary_intensities(image[None], plan, name == "adc", random) * inside
            for name, image in zip(case.stage.images.names, images, strict=True)
        ]
        if case.context:
            mistaken = Reader(warp.mistaken(plan.guide_error_mm, random), case.context.grid, centre_mm, self.device)
            inputs.append(mistaken(self._mapped(case.context.path)))

        labels = dict(zip(case.stage.targets.names, read(self._mapped(case.stage.targets.path)) / FULL, strict=True))
        known = dict.fromkeys(labels, inside)
        if "pz" in labels:
            # Zones are learnt as a choice between the two, wherever either was drawn.
            either = labels["pz"] + labels["tz"]
            for zone in ("pz", "tz"):
                labels[zone], known[zone] = labels[zone] / either.clamp(min=1e-3), either * inside
        nothing = torch.zeros_like(inside)
        return Batch(
            torch.cat(inputs),
            torch.stack([labels.get(name, nothing) for name in self.classes]),
            torch.stack([known.get(name, nothing) for name in self.classes]),
        )

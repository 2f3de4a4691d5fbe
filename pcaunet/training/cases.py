"""What a fold's two networks train on. Everything here comes from the fold's training cases alone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice

from pcaunet.errors import CaseError, PcaunetError
from pcaunet.geometry import Volume
from pcaunet.inference.engine import Engine
from pcaunet.plan import Plan
from pcaunet.preprocessing.cache import CachedCase
from pcaunet.preprocessing.inputs import context_images, crop_box, crop_scaling
from pcaunet.preprocessing.location import Location, choose_location
from pcaunet.preprocessing.prior import Prior
from pcaunet.preprocessing.stacks import FULL, Stack
from pcaunet.scan import PZ, TZ, Channel, Labels
from pcaunet.training.patches import TrainingCase

log = logging.getLogger(__name__)
_MISSED_DICE = 0.5
_PRIOR_REACH_MM = 20.0
_PRIOR_GROUPS = 3


@dataclass(frozen=True)
class MainInputs:
    cases: list[TrainingCase]
    population: dict[Channel, tuple[float, float]]
    prior: Prior | None


def locator_cases(cached: Mapping[str, CachedCase]) -> list[TrainingCase]:
    stages = [case.locator for case in cached.values() if case.locator and case.locator.centres]
    return [TrainingCase(stage=stage, crop=[(0, length) for length in stage.images.grid.shape_zyx]) for stage in stages]


def main_inputs(cached: Mapping[str, CachedCase], plan: Plan, locator: Engine | None, folder: Path) -> MainInputs:
    """Crops, guides and priors follow the located gland, as they will in prediction."""
    cached = {name: case for name, case in cached.items() if set(case.main.targets.names) & set(plan.classes)}
    locations: dict[str, Location | None] = {}
    for case_id, case in cached.items():
        try:
            locations[case_id] = _locate(case, locator) if locator else None
        except CaseError as error:
            log.warning("left out of this fold's training: %s", error.describe(case_id))
    population = _population(list(cached.values()), plan.channels)
    located = [(cached[case_id], location) for case_id, location in locations.items() if location]
    prior, priors_without = _priors(located, plan.prior.mu) if plan.prior else (None, [None])

    cases = []
    for number, (case_id, location) in enumerate(locations.items()):
        stage, context = cached[case_id].main, None
        crop = crop_box(stage.images.grid, location.box if location else None, plan)
        images = stage.images.array[(slice(None), *bounding_box_to_slice(crop))]
        if location and (plan.guide or prior):
            grid = location.gland.grid.widened(_PRIOR_REACH_MM * bool(prior))
            context = Stack.write(
                folder / f"{number}.npy",
                context_images(location, plan, priors_without[number % len(priors_without)], grid),
                grid,
                np.float16,
            )
        cases.append(
            TrainingCase(stage=stage, crop=crop, scaling=crop_scaling(images, plan, population), context=context)
        )
    return MainInputs(cases, population, prior)


def _locate(case: CachedCase, locator: Engine) -> Location:
    """Where the locator misses a labelled gland the label stands in, or the case would teach nothing."""
    stage = case.locator or case.main
    located = Volume(locator.probabilities(stage.images.array.astype(np.float32))[0], stage.images.grid)
    if not stage.centres:
        return choose_location(located)
    drawn = located.with_array(stage.targets.volume("gland").array / np.float32(FULL))
    if located.array.max() >= 0.5:
        location = choose_location(located)
        found = location.gland.resampled(drawn.grid).array
        if 2 * (found * drawn.array).sum() / (found.sum() + drawn.array.sum()) >= _MISSED_DICE:
            return location
    return choose_location(drawn)


def _priors(located: Sequence[tuple[CachedCase, Location]], mu: float) -> tuple[Prior, Sequence[Prior | None]]:
    """The model's prior, and for each group of cases the one that it trains with, built from the other groups.

    A case's own lesion shows in a prior that was built from it, and the network would learn to look for that.
    """
    whole, without = Prior.build((_labels(*case) for case in located), mu), []
    for group in range(_PRIOR_GROUPS):
        others = (_labels(*case) for number, case in enumerate(located) if number % _PRIOR_GROUPS != group)
        try:
            without.append(replace(Prior.build(others, mu), peak=whole.peak))
        except PcaunetError:  # All lesions are in this group.
            without.append(whole)
    return whole, without


def _labels(case: CachedCase, location: Location) -> Labels:
    targets = case.main.targets
    masks = {
        name: (stack.volume(name).array > FULL // 2).astype(np.uint8) for stack in case.labels for name in stack.names
    }
    zones = Volume(np.where(masks["pz"], np.uint8(PZ), masks["tz"] * TZ), targets.grid) if "pz" in masks else None
    return Labels(
        gland=Volume(masks["gland"], targets.grid) if "gland" in masks else location.gland,
        zones=zones,
        lesion=Volume(masks["lesion"], targets.grid) if "lesion" in masks else None,
    )


def _population(cases: Sequence[CachedCase], channels: Sequence[Channel]) -> dict[Channel, tuple[float, float]]:
    population = {}
    for channel in channels:
        mean, mean_square = np.mean([case.moments[channel] for case in cases if channel in case.moments], 0).tolist()
        population[channel] = mean, max(mean_square - mean**2, 1e-12) ** 0.5
    return population

"""Where a fold's networks start: at random, or from another model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pcaunet.errors import PcaunetError
from pcaunet.geometry import Array
from pcaunet.model import Member, Model, Weights
from pcaunet.networks.unet import UNet, locator_network, main_network
from pcaunet.plan import LocatorPlan, Plan


@dataclass(frozen=True)
class Start:
    init: Model | None = None
    """Both networks start from this model's weights, where they fit."""
    locator: Model | None = None
    """Its locator is taken as it is, and not trained."""

    def members(self, fold: str) -> dict[str, Member]:
        return {role: _member(model, fold) for role, model in (("init", self.init), ("locator", self.locator)) if model}

    def check(self, plan: Plan) -> None:
        if self.locator and not (plan.locator and _fits(self.locator.plan.locator, plan.locator)):
            raise PcaunetError(f"the locator to be taken does not fit this plan. {_how_to_fit(self.locator)}")
        if self.init and not self.initialised(plan):
            raise PcaunetError(f"the --init model's networks differ from this plan's. {_how_to_fit(self.init)}")

    def initialised(self, plan: Plan) -> list[str]:
        """The networks that `init` can start."""
        if not self.init:
            return []
        fitting = {"locator": plan.locator and not self.locator and _fits(self.init.plan.locator, plan.locator)}
        fitting["main"] = self.init.plan.network == plan.network
        return [name for name, fits in fitting.items() if fits]

    def locator_network(self, plan: Plan, locator: LocatorPlan, fold: str) -> UNet:
        network = _seeded(lambda: locator_network(locator.network), plan.seed)
        source = self.locator or (self.init if "locator" in self.initialised(plan) else None)
        return network.load_weights(_member(source, fold).weights("locator")) if source else network

    def main_network(self, plan: Plan, fold: str) -> UNet:
        network = _seeded(lambda: main_network(plan), plan.seed)
        if not self.init or "main" not in self.initialised(plan):
            return network
        weights, theirs = network.weights(), self.init.plan
        for name, array in _member(self.init, fold).weights("main").items():
            if name.startswith("head."):
                _copy_named(weights, name, array, 0, _output_names(plan), _output_names(theirs))
            elif name in network.input_kernels:
                weights[name] *= 0  # A new channel starts silent, so the network starts as it was.
                _copy_named(weights, name, array, 1, plan.input_names, theirs.input_names)
            else:
                weights[name] = array
        return network.load_weights(weights)


def _member(model: Model, fold: str) -> Member:
    """The same fold where there is one: on the same cohort, it alone has not seen this fold's validation cases."""
    return next((member for member in model.members if member.record.fold == fold), model.members[0])


def _fits(theirs: LocatorPlan | None, ours: LocatorPlan) -> bool:
    return theirs is not None and (theirs.network, theirs.spacing_mm) == (ours.network, ours.spacing_mm)


def _how_to_fit(model: Model) -> str:
    prefix, stage = ("locator.", model.plan.locator) if model.plan.locator else ("", model.plan)
    return (
        f"Plan again with --set {prefix}spacing_mm={','.join(map(str, stage.spacing_mm))} "
        f"--set '{prefix}network={stage.network.model_dump_json()}'"
    )


def _seeded(build: Callable[[], UNet], seed: int) -> UNet:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def _output_names(plan: Plan) -> tuple[str, ...]:
    return ("background",) * (plan.network.output == "softmax") + plan.classes


def _copy_named(
    weights: Weights, name: str, array: Array, axis: int, ours: Sequence[str], theirs: Sequence[str]
) -> None:
    for shared in set(ours) & set(theirs):
        weights[name].swapaxes(0, axis)[ours.index(shared)] = array.swapaxes(0, axis)[theirs.index(shared)]

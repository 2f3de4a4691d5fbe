"""Hooks add to a prediction. They run after it, on read-only arrays, so they cannot change a mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.inference.engine import Engine
from pcaunet.plan import Plan
from pcaunet.prediction import Prediction


@dataclass(frozen=True, kw_only=True)
class MemberRun:
    """What one member of the ensemble saw and gave."""

    plan: Plan
    engine: Engine
    """`engine.network` is the torch module. Prediction runs on a copy of it."""
    grid: Grid
    """The crop at the plan's spacing, with axes nearest to left, posterior and superior."""
    inputs: Array
    """(channel, z, y, x), in the order of `plan.input_names`."""
    probabilities: Array
    """(class, z, y, x), in the order of `plan.classes`."""


@dataclass(frozen=True, kw_only=True)
class HookResult:
    maps: Mapping[str, Volume] = field(default_factory=dict)
    """On any grid. Each is placed on the T2W's and written as <name>.nii.gz."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """For case.json."""
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    """Shown with the case, but no reason to doubt it."""


class Hook(Protocol):
    """A hook's repr is part of a run's settings: make it a dataclass, and a rerun notices when it changes."""

    def __call__(self, prediction: Prediction, runs: Sequence[MemberRun]) -> HookResult: ...

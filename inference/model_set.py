"""The models of one prediction, and what they need and give together. Nothing here imports torch."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from pcaunet.cohort.case import Case
from pcaunet.errors import PcaunetError
from pcaunet.model import BUNDLED_FOLDER, Model
from pcaunet.plan import CLASSES, DiffusionPlan
from pcaunet.preprocessing.loading import load_scan
from pcaunet.scan import CHANNELS, Scan

ModelLike = Model | str | PathLike[str]


class ModelSet:
    """With no model given, it holds the bundled one."""

    def __init__(self, model: ModelLike | Sequence[ModelLike] = ()) -> None:
        given = [model] if isinstance(model, Model | str | PathLike) else model or [BUNDLED_FOLDER]
        self.models = [one if isinstance(one, Model) else Model.load(Path(one)) for one in given]
        plans = [one.plan for one in self.models]
        self.channels = tuple(name for name in CHANNELS if any(name in plan.channels for plan in plans))
        known = {name for plan in plans for name in (*plan.classes, *["gland"] * (plan.locator is not None))}
        self.classes = tuple(name for name in CLASSES if name in known)
        ways = {plan.diffusion for plan in plans if len(plan.channels) > 1}
        if len(ways) > 1:
            raise PcaunetError("these models make ADC and high-b in different ways. Predict with each of them apart.")
        self.diffusion = ways.pop() if ways else DiffusionPlan()

    @property
    def identity(self) -> str:
        return "+".join(model.identity for model in self.models)

    @property
    def simulated(self) -> bool:
        return any(model.simulated for model in self.models)

    def load(self, case: Case) -> Scan:
        """Reads images and never labels. It is safe to call from other threads while a prediction runs."""
        return load_scan(case, self.channels, self.diffusion)

    def has_seen(self, scan: Scan) -> bool:
        """Whether any member was trained on this T2W."""
        return any(model.has_seen(scan.scan_hash) for model in self.models)

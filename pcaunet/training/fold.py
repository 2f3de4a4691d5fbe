"""One fold: the locator, then the main network, then a member of the model."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pcaunet.documents import Document
from pcaunet.errors import PcaunetError
from pcaunet.files import content_hash
from pcaunet.inference.engine import Engine
from pcaunet.model import Member, MemberRecord, Weights
from pcaunet.networks.unet import UNet
from pcaunet.plan import ClassName, InferencePlan, Plan, StagePlan
from pcaunet.preprocessing.cache import CachedCase
from pcaunet.run import Run
from pcaunet.training.cases import locator_cases, main_inputs
from pcaunet.training.checkpoint import Progress, read_progress
from pcaunet.training.patches import Patches, TrainingCase
from pcaunet.training.ranks import Ranks
from pcaunet.training.schedule import Budget
from pcaunet.training.stage import StageTrainer
from pcaunet.training.start import Start

log = logging.getLogger(__name__)
STAGES = ("locator", "main")
_CLOSING_SECONDS = 2.0
# These change what prediction does or how long training takes, so a trained fold stays valid when they are edited.
_FREE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("reasons", "inference", "detection", "budget", "preset"), True),
    "training": {"epochs", "precision", "compile"},
    "locator": {"vote": True, "time_share": True, "training": {"epochs", "precision", "compile"}},
}


class FoldRecord(Document):
    format_version: Literal[1] = 1
    training_key: str
    other_seconds: float = 0.0
    """Spent outside the two training loops, across restarts."""


@dataclass(frozen=True, kw_only=True)
class FoldJob:
    name: str
    run: Run
    plan: Plan
    cases: Mapping[str, CachedCase]
    """Its training cases."""
    validation: tuple[str, ...]
    simulated: bool
    start: Start
    seconds: float | None
    epochs: int | None

    @property
    def folder(self) -> Path:
        return self.run.training / f"fold_{self.name}"

    @property
    def member_folder(self) -> Path:
        return self.run.model / f"fold_{self.name}"

    @cached_property
    def plan_key(self) -> str:
        cases = [case.content_hash for case in self.cases.values()]
        return content_hash([self.plan.model_dump(exclude=_FREE_KEYS), cases])

    @property
    def training_key(self) -> str:
        """Changes with whatever would make its checkpoints another training's."""
        starts = self.start.members(self.name).items()
        return "-".join([self.plan_key, *(role + member.record.weights_hash[:8] for role, member in starts)])

    def member(self) -> Member | None:
        return Member.load(self.member_folder) if (self.member_folder / "member.json").exists() else None

    def record(self) -> FoldRecord:
        path = self.folder / "fold.json"
        return FoldRecord.load(path) if path.exists() else FoldRecord(training_key=self.training_key)

    def checkpoint(self, stage: str) -> Path:
        return self.folder / f"{stage}.safetensors"

    def progress(self) -> dict[str, Progress]:
        return {stage: read_progress(self.checkpoint(stage)) for stage in STAGES if self.checkpoint(stage).exists()}

    def stages(self) -> dict[str, StagePlan]:
        """Those that it trains."""
        return ({"locator": self.plan.locator} if self.plan.locator and not self.start.locator else {}) | {
            "main": self.plan
        }

    def steps(self, stage: StagePlan) -> int:
        return (self.epochs or stage.training.epochs) * stage.training.steps_per_epoch

    def is_finished(self) -> bool:
        """Whether its member has had at least the training that is asked for."""
        if (member := self.member()) is None:
            return False
        if self.seconds:
            return member.record.seconds >= self.seconds
        return all(member.record.steps[name] >= self.steps(stage) for name, stage in self.stages().items())

    def follows_another_plan(self) -> bool:
        member = self.member()
        return not (member.record if member else self.record()).training_key.startswith(self.plan_key)

    def check_labels(self) -> None:
        """An output that never saw its class would still give masks."""
        for name in dict.fromkeys((*self.plan.classes, *["gland"] * ("locator" in self.stages()))):
            stages = [case.main for case in self.cases.values()]
            if not any(name in (stage.targets.names if name in ("pz", "tz") else stage.centres) for stage in stages):
                raise PcaunetError(
                    f"fold {self.name} has no training case with a {name} label. "
                    "Label more cases, use --fold all, or plan without that class."
                )

    def conflicts(self) -> bool:
        """Whether training would overwrite another training's work."""
        member, resumable = self.member(), bool(self.progress())
        if member and (member.record.training_key != self.training_key or not (resumable or self.is_finished())):
            return True
        return resumable and self.record().training_key != self.training_key


def train_fold(job: FoldJob, ranks: Ranks, since: float, on_checkpoint: Callable[[FoldJob], None]) -> None:
    """`since` is the time.monotonic() from which the fold's time counts."""
    plan = job.plan
    other_before = job.record().other_seconds if job.progress() else 0.0
    trained = {stage: progress.seconds for stage, progress in job.progress().items()}
    spent_before = other_before + sum(trained.values())

    def other_seconds() -> float:
        return ranks.largest(spent_before + time.monotonic() - since - sum(trained.values()))[0]

    def train(
        name: str, network: UNet, cases: list[TrainingCase], classes: tuple[ClassName, ...], seconds: float
    ) -> int:
        stage = job.stages()[name]
        record = FoldRecord(training_key=job.training_key, other_seconds=other_seconds())
        ranks.from_first(lambda: record.save(job.folder / "fold.json"))
        seed = [plan.seed, STAGES.index(name), *job.name.encode()]
        patches = Patches(cases, stage, classes, seed, ranks.rank, ranks.size, ranks.device)
        trainer = StageTrainer(f"fold {job.name}, {name}", network, patches, job.checkpoint(name), ranks)
        budget = Budget(seconds=seconds) if job.seconds else Budget(steps=job.steps(stage))
        progress = trainer.train(budget, lambda: on_checkpoint(job))
        trained[name] = progress.seconds
        log.info("Fold %s, %s: %d steps in %.0f s.", job.name, name, progress.step, progress.seconds)
        return progress.step

    parts: dict[str, Weights] = {}
    steps, locator, total = {}, None, job.seconds or 0.0
    if plan.locator:
        network = job.start.locator_network(plan, plan.locator, job.name)
        if "locator" in job.stages():
            seconds = plan.locator.time_share * total
            steps["locator"] = train("locator", network, locator_cases(job.cases), ("gland",), seconds)
        parts["locator"] = network.weights()
        # Training must not depend on the plan's inference keys, which may be edited later.
        locator = Engine(network, plan.locator, InferencePlan(flip=False), ranks.device)

    preparing = time.monotonic()
    inputs = ranks.from_first(lambda: main_inputs(job.cases, plan, locator, job.folder / "guides"))
    # Validating a case takes about ten times as long as locating its gland.
    validation_seconds = len(job.validation) * max(10 * (time.monotonic() - preparing) / len(job.cases), 0.3)
    closing = ranks.largest(min(validation_seconds + _CLOSING_SECONDS, total / 4))[0]
    network = job.start.main_network(plan, job.name)
    seconds = total - other_seconds() - trained.get("locator", 0.0) - closing
    # On a budget too small for its overheads, overrunning beats a network that has learnt nothing.
    steps["main"] = train("main", network, inputs.cases, plan.classes, max(seconds, total / 5))

    parts["main"] = network.weights()
    if inputs.prior:
        parts["prior"] = inputs.prior.to_arrays()
    starts = [member.record for member in job.start.members(job.name).values()]
    seen = {case.scan_hash for case in job.cases.values()}.union(*(record.seen_scans for record in starts))
    record = MemberRecord(
        fold=job.name,
        training_key=job.training_key,
        steps=steps,
        seconds=job.seconds or sum(trained.values()),
        population=inputs.population,
        seen_scans=tuple(sorted(seen)),
        simulated=job.simulated or any(record.simulated for record in starts),
    )
    ranks.from_first(lambda: _publish(job, record, parts))


def _publish(job: FoldJob, record: MemberRecord, parts: dict[str, Weights]) -> None:
    if job.validation:  # It was fitted to this fold's earlier weights.
        (job.run.model / "calibration.json").unlink(missing_ok=True)
    Member.save(job.member_folder, record, parts)
    shutil.rmtree(job.folder / "guides", ignore_errors=True)

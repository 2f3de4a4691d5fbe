"""pcaunet_tune: Gunashekar's Bayesian search over learning rate and patch size, and over the prior's μ."""

import logging
import time as clock
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from pcaunet.errors import DivergedError, PcaunetError
from pcaunet.evaluation.scoring import Evaluation
from pcaunet.files import content_hash, exclusive
from pcaunet.model import ALL
from pcaunet.plan import Plan
from pcaunet.run import Run
from pcaunet.tables import write_table
from pcaunet.training.schedule import parse_duration
from pcaunet.workflows.train import train_model

if TYPE_CHECKING:
    from optuna import Study, Trial

log = logging.getLogger(__name__)
METRICS = ("detection", "dice")
_STUDY = "study.sqlite"
_RATE_RANGE = 5.0
_MUS = (0.0, 0.003, 0.01, 0.03, 0.1, 0.33)
_UNTUNED: dict[str, Any] = {
    "reasons": True,
    "patch_size": True,
    "prior": {"mu"},
    "training": {"optimiser": {"learning_rate"}},
}


def tune_plan(
    run: Path | str,
    *,
    time: str | float = "2h",
    trials: int = 20,
    folds: Sequence[int | str] = (0, 1),
    metric: str | None = None,
    device: str = "auto",
) -> Plan:
    """Searches for `time`, summed across restarts, and writes the best trial's values into RUN/plan.json.

    Each trial trains for an equal time, sized so that `trials` whole ones fit; pruned ones leave room for more.
    """
    place, seconds, names = Run.open(run), parse_duration(time), [str(fold) for fold in folds]
    plan = place.plan()
    metric = metric or ("detection" if "lesion" in plan.classes else "dice")
    if metric not in METRICS or (metric == "detection" and "lesion" not in plan.classes):
        raise PcaunetError(f"this plan cannot be scored by '{metric}'. Use dice, or detection where it has lesions.")
    if ALL in names or not names or trials < 1:
        raise PcaunetError("tuning needs a trial or more, on validation folds. Give fold numbers, such as --fold 0 1.")
    scans = [case.scan_hash for case in place.fingerprint().cases]
    key = content_hash([plan.model_dump(exclude=_UNTUNED), place.splits().model_dump(), scans, names, metric])
    folder = place.folder / "tuning" / key
    with exclusive(folder):
        search = _Search(place, folder, names, metric, device)
        search.open(plan, seconds / trials / len(names))
        search.run_until(seconds)
        return search.write_back(plan)


class _Search:
    def __init__(self, run: Run, folder: Path, folds: list[str], metric: str, device: str) -> None:
        self.run, self.folder, self.folds, self.metric, self.device = run, folder, folds, metric, device
        self.study = _load_study(folder)
        self._has_zones = "pz" in run.fingerprint().summary.labelled or run.plan().bundled_anatomy

    def open(self, plan: Plan, fold_seconds: float) -> None:
        """The first call fixes the search space and a trial's length, so that all trials compare."""
        if not self._finished() and Plan.load_if_whole(self.folder / "plan.json") != plan:
            # With no result yet, an edited plan is a new start.
            (self.folder / _STUDY).unlink()
            self.study = _load_study(self.folder)
        if "spent" not in self.study.user_attrs:
            plan.save(self.folder / "plan.json")
            self.study.set_user_attr("fold_seconds", fold_seconds)
            first = {"learning_rate": plan.training.optimiser.learning_rate, "patch_scale": 1.0, "depth_scale": 1.0}
            if plan.prior:
                first["mu_step"] = int(np.abs(np.subtract(_MUS, plan.prior.mu)).argmin())
            self.study.enqueue_trial(first, skip_if_exists=True)
            self.study.set_user_attr("spent", 0.0)
        self.start = Plan.load(self.folder / "plan.json")
        for trial in self.study.trials:
            if trial.state.name == "RUNNING":  # Cut short; the same values find its checkpoints again.
                self.study.tell(trial.number, state=type(trial.state).FAIL)
                self.study.enqueue_trial(trial.params)

    def run_until(self, seconds: float) -> None:
        from optuna.trial import TrialState

        whole_trial = self.study.user_attrs["fold_seconds"] * len(self.folds)
        while (spent := self.study.user_attrs["spent"]) + whole_trial <= seconds or not self._finished():
            started, trial = clock.monotonic(), self.study.ask()
            try:
                score = self._score(trial)
                self.study.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
            finally:
                self.study.set_user_attr("spent", spent + clock.monotonic() - started)
            log.info("Trial %d: %s with %s.", trial.number, "pruned" if score is None else f"{score:.3f}", trial.params)

    def write_back(self, plan: Plan) -> Plan:
        rows = [
            {"trial": trial.number, "state": trial.state.name.lower(), self.metric: trial.value}
            | {key: str(value) if isinstance(value, list) else value for key, value in trial.user_attrs.items()}
            for trial in self.study.trials
            if trial.user_attrs
        ]
        write_table(self.folder.parent / "trials.csv", rows, list(rows[0]))
        best = self.study.best_trial
        reason = (
            f"The best of {len(rows)} trials: {self.metric} {best.value:.3f} on validation folds "
            f"{', '.join(self.folds)}, whose figures are therefore no longer independent."
        )
        tuned = plan.changed(best.user_attrs, reason)
        self.run.replace(self.run.plan_path, tuned)
        log.info("%s Wrote %s into %s.", reason, best.user_attrs, self.run.plan_path)
        return tuned

    def _finished(self) -> bool:
        return any(trial.state.name == "COMPLETE" for trial in self.study.trials)

    def _values(self, trial: "Trial") -> dict[str, Any]:
        rate = self.start.training.optimiser.learning_rate
        in_plane, depth = (trial.suggest_float(name, 0.5, 2.0, step=0.25) for name in ("patch_scale", "depth_scale"))
        sizes = zip(self.start.patch_size, (in_plane, in_plane, depth), self.start.network.total_stride, strict=True)
        values = {
            "training.optimiser.learning_rate": trial.suggest_float(
                "learning_rate", rate / _RATE_RANGE, rate * _RATE_RANGE, log=True
            ),
            "patch_size": [max(round(size * scale / stride), 1) * stride for size, scale, stride in sizes],
        }
        if self.start.prior and self._has_zones:
            values["prior.mu"] = _MUS[trial.suggest_int("mu_step", 0, len(_MUS) - 1)]
        return values

    def _score(self, trial: "Trial") -> float | None:
        """None where the trial is pruned, after a fold that falls below the median, or diverges."""
        values = self._values(trial)
        for key, value in values.items():
            trial.set_user_attr(key, value)
        # The first trial trains the locators, in extra time, and the others share them.
        first = self.folder / "first"
        is_first, locator = not self._finished(), self.start.locator
        variant = self.run.variant(
            first if is_first else self.folder / content_hash(values), self.start.changed(values, "")
        )
        seconds = self.study.user_attrs["fold_seconds"] / (1 - locator.trained_share if locator and is_first else 1)
        score = None
        for number, fold in enumerate(self.folds):
            if number and trial.should_prune():
                return None
            shared = first if locator and not is_first else None
            try:
                trained = train_model(
                    variant, folds=[fold], time=seconds, device=self.device, locator=shared, restart=True
                )
            except DivergedError:
                if is_first:
                    raise
                return None
            if trained.validation:
                score = _figure(trained.validation, self.metric)
                trial.report(score, number)
        return score


def _figure(validation: Evaluation, metric: str) -> float:
    """The PI-CAI score, or the mean Dice of the classes. A part that these folds leave undefined is left out."""
    figures = validation.figures.get(metric, {})
    parts = [figures[name]["value"] for name in figures if metric == "dice" or name in ("auroc", "ap")]
    if not (defined := [part for part in parts if part is not None]):
        raise PcaunetError(f"the validation folds give no {metric} figure. Choose folds that have such labels.")
    return fmean(defined)


def _load_study(folder: Path) -> "Study":
    try:
        import optuna
    except ImportError:
        raise PcaunetError("tuning needs Optuna. Install it with: pip install optuna") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = optuna.storages.RDBStorage(f"sqlite:///{(folder / _STUDY).resolve().as_uri()}?uri=true")
    study = optuna.create_study(storage=storage, study_name="pcaunet", direction="maximize", load_if_exists=True)
    # Seeded by the trials so far, or a restart would draw the first ones again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=len(study.trials))
    study.pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    return study

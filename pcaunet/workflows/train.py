"""pcaunet_train."""

import logging
import time as clock
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pcaunet.cohort.case import Case
from pcaunet.errors import PcaunetError
from pcaunet.evaluation.scoring import Evaluation
from pcaunet.evaluation.summary import summary_lines
from pcaunet.files import exclusive
from pcaunet.inference.outlining import outlining
from pcaunet.model import ALL, BUNDLED_FOLDER, Model
from pcaunet.preprocessing.cache import CachedCase, fill_cache
from pcaunet.preprocessing.prior import Prior
from pcaunet.reporting.prior_picture import save_prior_picture
from pcaunet.reporting.progress import save_progress_plot
from pcaunet.run import Fold, Run
from pcaunet.training.earlier_work import prepare_model_folder
from pcaunet.training.fold import FoldJob, train_fold
from pcaunet.training.logbook import logging_to
from pcaunet.training.ranks import join_ranks
from pcaunet.training.schedule import parse_duration
from pcaunet.training.start import Start
from pcaunet.training.validation import validate_fold, validate_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: Model
    validation: Evaluation | None
    """Out of fold, over the folds that are trained so far. None with `--fold all` alone."""


def train_model(
    run: Run | Path | str,
    *,
    folds: Sequence[int | str] | str | None = None,
    time: str | float | None = None,
    epochs: int | None = None,
    device: str = "auto",
    init: Path | str | None = None,
    locator: Path | str | None = None,
    restart: bool = False,
    started: float | None = None,
) -> Trained:
    """Trains from RUN/plan.json into RUN/model, and continues where an earlier call stopped.

    `time` is for all the folds together, as "10m" or in seconds. It counts from `started`, a time.monotonic().
    """
    since = started or clock.monotonic()
    if time is not None and epochs is not None:
        raise PcaunetError("--time and --epochs exclude each other. Pass one of them.")
    if epochs is not None and epochs < 1:
        raise PcaunetError(f"--epochs is {epochs}. Pass 1 or more.")
    seconds = None if time is None else parse_duration(time)
    place = Run.open(run)
    cases = place.cases()
    splits = _checked_splits(place, cases)
    chosen = _chosen_folds(folds, splits)
    plan = place.plan()
    if plan.locator and plan.locator.source == "bundled":
        locator = locator or BUNDLED_FOLDER
    start = Start(*(_load_start(model, place) for model in (init, locator)))
    start.check(plan)
    simulated = any(case.simulated for case in cases.values())

    with join_ranks(device) as ranks, ExitStack() as held:

        def prepare() -> Mapping[str, CachedCase]:
            for name in chosen:
                held.enter_context(exclusive(place.training, f"fold_{name}"))
            held.enter_context(logging_to(place.training / "training.log"))
            with exclusive(place.shared, wait=True), outlining(plan, device) as outline:
                return fill_cache(list(cases.values()), plan, place.cases_cache, outline)

        cached = ranks.from_first(prepare)
        jobs = {
            name: FoldJob(
                name=name,
                run=place,
                plan=plan,
                cases={case_id: cached[case_id] for case_id in fold.train},
                validation=fold.validation,
                simulated=simulated,
                start=start,
                seconds=seconds and seconds / len(chosen),
                epochs=epochs,
            )
            for name, fold in splits.items()
        }
        for name in chosen:
            jobs[name].check_labels()
        ranks.from_first(lambda: prepare_model_folder(jobs, chosen, restart))
        if start.init:
            log.info("Starting the %s network from %s.", " and the ".join(start.initialised(plan)), init)
        for job in map(jobs.__getitem__, chosen):
            if ranks.from_first(job.is_finished):
                log.info("Fold %s has had this much training already.", job.name)
            else:
                log.info("Fold %s: training on %d cases, on %s.", job.name, len(job.cases), ranks.device)
                train_fold(job, ranks, since, _plot_progress)
            if ranks.is_first:
                _plot_prior(job)
                validate_fold(job, cases, device)
            since = clock.monotonic()

        def conclude() -> Evaluation | None:
            with exclusive(place.folder, wait=True):
                return validate_run(list(jobs.values()), cases, device)

        validation = ranks.from_first(conclude)
        model = Model.load(place.model)
        if validation:
            log.info("Out-of-fold validation, in %s:\n%s", place.validation, "\n".join(summary_lines(validation)))
        used = [member.record.fold for member in model.members]
        simulated_note = ", trained on SIMULATED scans," * model.simulated
        log.info("The model%s is in %s. It predicts with fold %s.", simulated_note, place.model, ", ".join(used))
        if unused := [name for name, job in jobs.items() if name not in used and job.member()]:
            log.warning("Fold %s is kept but left out. To switch to it, train it again.", ", ".join(unused))
    return Trained(model, validation)


def _checked_splits(run: Run, cases: Mapping[str, Case]) -> dict[str, Fold]:
    """splits.json may have been edited."""
    splits = {str(number): fold for number, fold in enumerate(run.splits().folds)}
    for name, fold in splits.items():
        if unknown := [case_id for case_id in (*fold.train, *fold.validation) if case_id not in cases]:
            raise PcaunetError(f"{run.splits_path} names {unknown[0]}, which is no case of this run. Take it out.")
        training_patients = {cases[case_id].patient for case_id in fold.train}
        if leaked := [case_id for case_id in fold.validation if cases[case_id].patient in training_patients]:
            raise PcaunetError(
                f"in {run.splits_path}, fold {name} both trains and validates on the patient of {leaked[0]}. "
                "Keep each patient on one side."
            )
    return splits | {ALL: Fold(train=tuple(sorted(cases)), validation=())}


def _chosen_folds(folds: Sequence[int | str] | str | None, splits: Mapping[str, Fold]) -> list[str]:
    names = [str(fold).lower() for fold in ([folds] if isinstance(folds, str | int) else folds or ())]
    if unknown := [name for name in names if name not in splits]:
        raise PcaunetError(f"there is no fold {unknown[0]}. Choose from {', '.join(splits)}.")
    return list(dict.fromkeys(names)) or [name for name in splits if name != ALL]


def _load_start(model: Path | str | None, run: Run) -> Model | None:
    if model is None:
        return None
    loaded = Model.load(model)
    if loaded.members[0].folder.parent.resolve() == run.model.resolve():
        raise PcaunetError(f"{model} is the model that this training would replace. Start from a copy of it.")
    return loaded


def _plot_progress(job: FoldJob) -> None:
    stages = {name: progress.epochs for name, progress in job.progress().items()}
    save_progress_plot(stages, f"Fold {job.name}" + " (simulated data)" * job.simulated, job.folder / "progress.png")


def _plot_prior(job: FoldJob) -> None:
    if job.plan.prior and (member := job.member()):
        save_prior_picture(Prior.from_arrays(member.weights("prior")), member.folder / "prior.png", job.simulated)

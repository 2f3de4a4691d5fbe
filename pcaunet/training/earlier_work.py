"""Making sure that a training neither overwrites nor mixes with another."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from pcaunet import __version__
from pcaunet.errors import PcaunetError
from pcaunet.files import exclusive, remove_partials
from pcaunet.model import ALL, Card
from pcaunet.training.fold import FoldJob

log = logging.getLogger(__name__)


def prepare_model_folder(jobs: Mapping[str, FoldJob], chosen: Sequence[str], restart: bool) -> None:
    """The caller holds the chosen folds' locks."""
    run, plan = jobs[ALL].run, jobs[ALL].plan
    with exclusive(run.folder, wait=True):
        members = {path.parent for path in run.model.glob("fold_*/member.json")}
        # A fold that is not being trained may have had its own start and budget, but must follow the same plan.
        if members - {job.member_folder for job in jobs.values()} or any(
            job.conflicts() if job.name in chosen else job.follows_another_plan() for job in jobs.values()
        ):
            if not restart:
                raise PcaunetError(
                    f"{run.folder} holds training from another plan, cohort or --init, or has lost its checkpoints. "
                    f"Pass --restart to move that to {run.folder / 'replaced'} and start anew, or use another folder."
                )
            _move_aside(jobs, chosen)
        for name in chosen:
            remove_partials(jobs[name].folder)
            remove_partials(jobs[name].member_folder)

        fingerprint = run.fingerprint()
        values = plan.lesion_values or sorted({value for case in fingerprint.cases for value in case.lesion_values})
        plan.save(run.model / "plan.json")
        Card(
            package_version=__version__,
            cohort=fingerprint.summary,
            lesion_values=tuple(values),
            predicts_with="all" if list(chosen) == [ALL] else "folds",
        ).save(run.model / "card.json")


def _move_aside(jobs: Mapping[str, FoldJob], chosen: Sequence[str]) -> None:
    run = jobs[ALL].run
    with ExitStack() as held:
        for name in jobs.keys() - set(chosen):
            held.enter_context(exclusive(run.training, f"fold_{name}"))
        kept = run.next_free("training-{}")
        kept.mkdir(parents=True)
        for folder in (run.model, run.validation, *filter(lambda path: path.is_dir(), run.training.glob("fold_*"))):
            if folder.exists():
                folder.rename(kept / folder.name)
    log.warning("The earlier training is now in %s.", kept)

"""pcaunet_plan."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pcaunet.cohort.case import Case, CaseList, ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.errors import PcaunetError
from pcaunet.files import exclusive, remove_partials
from pcaunet.inference.outlining import outlining
from pcaunet.plan import Plan
from pcaunet.planning.decisions import Decisions
from pcaunet.planning.fingerprint import Survey, make_fingerprint, survey_cohort
from pcaunet.planning.planner import make_plan, plan_reading
from pcaunet.planning.splits import make_splits
from pcaunet.preprocessing.cache import fill_cache, prune_cache, with_lesion_values
from pcaunet.reporting.plan_page import write_plan_page
from pcaunet.run import Run

log = logging.getLogger(__name__)
_PROBLEMS_SHOWN = 10


def check_cohort(
    cohort: Path | str,
    *,
    preset: str = "default",
    settings: Mapping[str, Any] | None = None,
    options: ReadOptions | None = None,
) -> Survey:
    """Reads every case as planning would, and writes nothing."""
    return _survey(find_cases(Path(cohort), options or ReadOptions()), Decisions(preset, settings or {}), None)


def plan_cohort(
    cohort: Path | str,
    run: Path | str,
    *,
    preset: str = "default",
    folds: int = 5,
    settings: Mapping[str, Any] | None = None,
    options: ReadOptions | None = None,
    skip_bad_cases: bool = False,
) -> Plan:
    """Fingerprints the cohort, writes the plan and the folds, and fills the cache. `settings` has dotted plan keys."""
    options = options or ReadOptions()
    chosen = {"lesion_values": options.lesion_values} if options.lesion_values else {}
    decisions = Decisions(preset, {**chosen, **(settings or {})})
    cases = find_cases(Path(cohort), options)
    if not any(case.label_files() or case.problem for case in cases):
        raise PcaunetError(
            f"no case in {cohort} has a label. Training needs gland, zones or lesion masks: "
            "name them in a manifest's columns, or save them as <case>_gland.nii.gz beside the scans."
        )
    place = Run(Path(run))
    place.claim()
    with exclusive(place.folder), ExitStack() as folds_held:
        for lock in place.training.glob(".fold_*.lock"):  # A running trainer reads the cache.
            folds_held.enter_context(exclusive(place.training, lock.stem.removeprefix(".")))
        remove_partials(place.folder)
        survey = _survey(cases, decisions, place.cache / "fingerprints")
        _report_problems(survey, skip_bad_cases)
        cases = [case for case in cases if case.case_id not in survey.problems]
        fingerprint = make_fingerprint(survey.measured, survey.problems)
        plan = make_plan(fingerprint, decisions)
        splits = make_splits(fingerprint.cases, folds, plan.seed)
        with outlining(plan) as outline:
            cached = fill_cache(cases, plan, place.cases_cache, outline)

        CaseList(cases=tuple(cases)).save(place.cases_path)
        fingerprint.save(place.fingerprint_path)
        place.replace(place.splits_path, splits)
        place.replace(place.plan_path, plan)
        prune_cache(cached, place.cases_cache)
        validation = {str(number): fold.validation for number, fold in enumerate(splits.folds)}
        write_plan_page(place.folder / "plan.html", plan, fingerprint, cached, validation)

    summary = fingerprint.summary
    log.info(
        "Planned %d %scases of %d patients: %s from %s, for a %s budget. %d odd cases. See %s.",
        summary.cases,
        "SIMULATED " * summary.simulated,
        summary.patients,
        ", ".join(plan.classes),
        ", ".join(plan.channels),
        plan.budget,
        len(fingerprint.outliers),
        place.folder / "plan.html",
    )
    if plan.locator and plan.locator.source == "bundled":
        log.info("The bundled anatomy model locates the gland.")
    if plan.bundled_anatomy:
        outlined = sum(case.stand_ins is not None for case in cached.values())
        log.info("The bundled model outlined the missing anatomy of %d cases; plan.html shows it.", outlined)
    return plan


def _survey(cases: list[Case], decisions: Decisions, cache: Path | None) -> Survey:
    channels, diffusion = plan_reading(decisions, cases)
    cases = [with_lesion_values(case, decisions.values.get("lesion_values")) for case in cases]
    return survey_cohort(cases, channels, diffusion, cache)


def _report_problems(survey: Survey, skip: bool) -> None:
    problems = [problem for found in survey.problems.values() for problem in found]
    if skip and survey.measured:
        for problem in problems:
            log.warning("left out: %s", problem)
    elif problems:
        more = [f"... and {len(problems) - _PROBLEMS_SHOWN} more; --check lists all."] * (
            len(problems) > _PROBLEMS_SHOWN
        )
        total = len(survey.problems) + len(survey.measured)
        heading = f"{len(survey.problems)} of {total} cases cannot be used, so nothing was planned."
        remedy = ["Mend them, or pass --skip-bad-cases to plan without them."] * bool(survey.measured)
        raise PcaunetError("\n".join([heading, *problems[:_PROBLEMS_SHOWN], *more, *remedy]))

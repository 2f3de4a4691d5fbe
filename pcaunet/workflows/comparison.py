"""pcaunet_compare: Saha's Table 1, for any training cohort and a separate test cohort."""

import logging
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pcaunet.cohort.case import ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.errors import PcaunetError
from pcaunet.evaluation.evaluate import evaluate_predictions
from pcaunet.evaluation.scoring import Evaluation
from pcaunet.model import ALL
from pcaunet.reporting.comparison import Results, write_comparison
from pcaunet.run import Run
from pcaunet.training.schedule import parse_duration
from pcaunet.workflows.planning import plan_cohort
from pcaunet.workflows.predict import predict_cohort
from pcaunet.workflows.train import train_model

log = logging.getLogger(__name__)
NETWORKS = ("unet", "seresnet", "unetpp", "attention")
PRIORS = {"none": None, "prevalence": 0.0, "zonal": 0.33, "hybrid": 0.01}


def compare_priors(
    cohort: Path | str,
    test: Path | str,
    output: Path | str,
    *,
    preset: str = "saha2020",
    settings: Mapping[str, Any] | None = None,
    networks: Sequence[str] = NETWORKS,
    time: str | float | None = None,
    epochs: int | None = None,
    device: str = "auto",
    options: ReadOptions | None = None,
    skip_bad_cases: bool = False,
) -> Results:
    """Trains each network with each prior on all of `cohort`, and scores it on `test`. `time` is for all together."""
    output, options = Path(output), options or ReadOptions()
    _check_cohorts(Path(cohort), Path(test), options)
    settings = {"prior.mu": PRIORS["hybrid"], **(settings or {})}
    plan = plan_cohort(
        cohort,
        output / "run",
        preset=preset,
        folds=2,
        settings=settings,
        options=options,
        skip_bad_cases=skip_bad_cases,
    )
    if plan.locator is None or "lesion" not in plan.classes:
        raise PcaunetError("comparing priors needs a locator and lesions. Give lesion masks, and keep the locator.")
    options = options.model_copy(update={"lesion_values": plan.lesion_values})
    plans = {
        (network, prior): plan.changed(
            {"network.architecture": network, "prior": None if mu is None else {"mu": mu}}, "A cell of the comparison."
        )
        for network, (prior, mu) in product(networks, PRIORS.items())
    }
    # The first cell trains the locator, in extra time, and the others share it.
    extra = 1 / (1 - plan.locator.trained_share)
    seconds = time and parse_duration(time) / (len(plans) - 1 + extra)
    locator = None
    results: dict[tuple[str, str], Evaluation] = {}
    for (network, prior), cell in plans.items():
        log.info("Training %s with prior %s (%d of %d).", network, prior, len(results) + 1, len(plans))
        variant = Run(output / "run").variant(output / f"{network}_{prior}", cell)
        budget = float(seconds) * (1 if locator else extra) if seconds else None
        train_model(variant, folds=ALL, time=budget, epochs=epochs, device=device, locator=locator, restart=True)
        locator = locator or variant.model
        predictions = variant.folder / "predictions"
        predict_cohort(test, predictions, [variant.model], masks_only=True, device=device, options=options)
        results[network, prior] = evaluate_predictions(
            predictions, test, variant.folder / "evaluation", options=options, plots=False
        )
    log.info("%s\nWrote %s.", write_comparison(results, output), output / "table.csv")
    return results


def _check_cohorts(cohort: Path, test: Path, options: ReadOptions) -> None:
    """Before hours of training."""
    training_patients = {case.patient for case in find_cases(cohort, options)}
    cases = find_cases(test, options)
    if shared := [case.case_id for case in cases if case.patient in training_patients]:
        raise PcaunetError(
            f"{len(shared)} test cases, such as {shared[0]}, have the patient id of a training case. "
            "Take them out of one cohort, or give them other ids if they are other people."
        )
    if not any(case.cspca is not None or case.label_files() for case in cases):
        raise PcaunetError(f"{test} has no labels. Give a test cohort with lesion masks or a cspca column.")

import csv

import pytest
from plan_builders import TINY

from pcaunet import PcaunetError, Plan, compare_priors, plan_cohort, tune_plan
from pcaunet.training import stage

pytestmark = pytest.mark.usefixtures("no_training_pictures")


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_search_survives_an_interruption_keeps_to_its_time_and_writes_back_its_best(
    small_cohort, tmp_path, monkeypatch, step_clock
):
    plan_cohort(small_cohort[0], tmp_path, folds=3, settings=TINY)
    step = stage.StageTrainer._step

    def failing_once(*arguments):
        if step_clock.seconds == 70:
            step_clock.seconds += 1
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(stage.StageTrainer, "_step", failing_once)
    search = {"time": "160s", "trials": 4, "folds": [0], "metric": "dice"}
    with pytest.raises(KeyboardInterrupt):
        tune_plan(tmp_path, **search)
    tuned = tune_plan(tmp_path, **search)

    assert 120 <= step_clock.seconds <= 161
    trials = rows_of(tmp_path / "tuning/trials.csv")
    assert [trial["state"] for trial in trials[:3]] == ["complete", "fail", "complete"]
    assert trials[1]["training.optimiser.learning_rate"] == trials[2]["training.optimiser.learning_rate"]
    best = max(trials, key=lambda trial: float(trial["dice"] or 0))
    assert tuned == Plan.load(tmp_path / "plan.json")
    assert tuned.training.optimiser.learning_rate == pytest.approx(
        float(best["training.optimiser.learning_rate"]), rel=1e-3
    )
    assert (str(list(tuned.patch_size)), tuned.prior.mu) == (best["patch_size"], float(best["prior.mu"]))
    assert tune_plan(tmp_path, **search) == tuned
    assert rows_of(tmp_path / "tuning/trials.csv") == trials


def test_tuning_refuses_a_fold_without_validation_cases(tiny_run):
    with pytest.raises(PcaunetError, match="validation folds"):
        tune_plan(tiny_run, folds=["all"])


def test_the_comparison_has_a_cell_for_each_network_and_prior(small_cohort, tmp_path):
    settings = TINY | {"crop.size": (24, 24, 8), "locator.training.steps_per_epoch": 20}
    results = compare_priors(*small_cohort, tmp_path, settings=settings, networks=["unet", "attention"], epochs=1)
    rows = rows_of(tmp_path / "table.csv")
    assert [(row["network"], row["prior"]) for row in rows] == list(results)
    assert [float(row["auroc"]) for row in rows] == [
        run.figures["detection"]["auroc"]["value"] for run in results.values()
    ]
    plans = [
        Plan.load(tmp_path / f"attention_{prior}/model/plan.json")
        for prior in ("none", "prevalence", "zonal", "hybrid")
    ]
    assert [plan.prior and plan.prior.mu for plan in plans] == [None, 0, 0.33, 0.01]
    assert {plan.network.architecture for plan in plans} == {"attention"}
    assert "SIMULATED" in (tmp_path / "table.md").read_text()
    assert (tmp_path / "froc.png").stat().st_size > 10_000


def test_the_comparison_refuses_test_patients_that_it_would_train_on(small_cohort, tmp_path):
    with pytest.raises(PcaunetError, match="patient id of a training case"):
        compare_priors(small_cohort[0], small_cohort[0], tmp_path)

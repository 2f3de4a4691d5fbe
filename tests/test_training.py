import json
import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from plan_builders import TINY
from typer.testing import CliRunner

from pcaunet import Model, PcaunetError, Predictor, Volume, find_cases, plan_cohort, train_model
from pcaunet.cli import plan as plan_command
from pcaunet.cli import train as train_command
from pcaunet.cohort.images import write_image
from pcaunet.inference.engine import Engine
from pcaunet.networks.device import choose_device
from pcaunet.networks.unet import locator_network
from pcaunet.preprocessing.cache import fill_cache
from pcaunet.preprocessing.stacks import Stack
from pcaunet.run import Run
from pcaunet.training import stage
from pcaunet.training.cases import main_inputs
from pcaunet.training.checkpoint import read_progress

pytestmark = pytest.mark.usefixtures("no_training_pictures")


@pytest.fixture
def run(small_cohort, tmp_path):
    plan_cohort(small_cohort[0], tmp_path / "run", folds=3, settings=TINY)
    return tmp_path / "run"


def weights_of(run, fold="all"):
    return (run / "model" / f"fold_{fold}" / "weights.safetensors").read_bytes()


def edit_plan(run, *keys, value):
    content = place = json.loads((run / "plan.json").read_text())
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    (run / "plan.json").write_text(json.dumps(content))


def copied_cohort(small_cohort, tmp_path):
    return shutil.copytree(small_cohort[0].parent, tmp_path / "cohort") / "train.csv"


def file_of(manifest, case_id, column):
    (case,) = (case for case in find_cases(manifest) if case.case_id == case_id)
    return (case.images | case.labels)[column].path


@pytest.mark.parametrize(("optimiser", "sent"), [("muon", signal.SIGINT), ("adam", signal.SIGTERM)])
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(run, tmp_path, monkeypatch, optimiser, sent):
    edit_plan(run, "training", "optimiser", "name", value=optimiser)
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    train_model(unbroken, folds="all", epochs=2)

    steps, step = iter(range(1, 100)), stage.StageTrainer._step

    def interrupted_step(*arguments):
        if next(steps) in (2, 10):
            os.kill(os.getpid(), sent)
        return step(*arguments)

    monkeypatch.setattr(stage.StageTrainer, "_step", interrupted_step)
    for name, reached in (("locator", 2), ("main", 4)):
        with pytest.raises(KeyboardInterrupt):
            train_model(run, folds="all", epochs=2)
        assert read_progress(run / f"training/fold_all/{name}.safetensors").step == reached
    train_model(run, folds="all", epochs=2)
    assert weights_of(run) == weights_of(unbroken)


def test_nothing_of_a_validation_case_reaches_its_folds_locator_prior_or_statistics(small_cohort, tmp_path):
    manifest = copied_cohort(small_cohort, tmp_path)

    def train(name):
        plan_cohort(manifest, tmp_path / name, folds=3, settings=TINY | {"crop.margin_mm": 12})
        (member,) = train_model(tmp_path / name, folds=[0], epochs=1).model.members
        return member

    def disturb(case_ids):
        for case_id in case_ids:
            for column in ("t2w", "adc", "lesion"):
                path = file_of(manifest, case_id, column)
                volume = Volume.from_sitk(sitk.ReadImage(path))
                write_image(volume.with_array(np.roll(volume.array, 1, 2)), path)

    first = train("first")
    fold = Run(tmp_path / "first").splits().folds[0]
    disturb(fold.validation)
    assert train("second").record.model_dump(exclude={"seconds"}) == first.record.model_dump(exclude={"seconds"})
    disturb(fold.train)
    assert not np.array_equal(train("third").weights("prior")["probability"], first.weights("prior")["probability"])


def test_every_case_is_validated_once_out_of_fold_and_a_rerun_changes_nothing(run):
    trained = train_model(run, epochs=6)
    assert [member.record.fold for member in trained.model.members] == ["0", "1", "2"]
    metrics = json.loads((run / "validation/metrics.json").read_text())
    assert (metrics["cases"], metrics["held_out"], metrics["simulated"]) == (9, True, True)
    assert metrics["dice"]["lesion"]["value"] > 0.3
    assert train_model(run, epochs=6).model.identity == trained.model.identity


def test_the_schedule_fits_the_time_across_stages_and_folds(run, step_clock):
    members = train_model(run, folds=[0, 1], time="40s").model.members
    assert [member.record.steps["locator"] for member in members] == [5, 5]
    assert 34 <= step_clock.seconds <= 40
    train_model(run, folds=[0, 1], time="60s")
    assert 54 <= step_clock.seconds <= 60


def test_a_nan_loss_stops_with_the_remedy_and_spares_the_trained_model(run, monkeypatch):
    train_model(run, folds="all", epochs=1)
    before = weights_of(run), (run / "training/fold_all/locator.safetensors").read_bytes()
    monkeypatch.setattr(stage, "learning_rate", lambda *_: 1e30)
    result = CliRunner().invoke(train_command.app, ["-i", str(run), "--fold", "all", "--epochs", "3"])
    assert result.exit_code == 2
    assert "NaN" in result.output
    assert "learning_rate" in result.output
    assert (weights_of(run), (run / "training/fold_all/locator.safetensors").read_bytes()) == before


def test_a_changed_plan_never_costs_a_trained_model(small_cohort, run):
    train_model(run, folds="all", epochs=1)
    before = weights_of(run)
    edit_plan(run, "inference", "flip", value=False)
    assert train_model(run, folds="all", epochs=1).model.plan.inference.flip is False
    plan_cohort(small_cohort[0], run, folds=3, settings=TINY | {"seed": 1})
    assert json.loads((run / "replaced/plan-1.json").read_text())["inference"]["flip"] is False
    for fold in ("all", 0):
        with pytest.raises(PcaunetError, match="--restart"):
            train_model(run, folds=[fold], epochs=1)
    train_model(run, folds="all", epochs=1, restart=True)
    assert weights_of(run / "replaced/training-1") == before != weights_of(run)


def test_fine_tuning_starts_from_the_model_and_marks_the_cases_that_it_saw(small_cohort, tiny_model, tmp_path):
    frozen = {"training.optimiser.learning_rate": 1e-9, "channels": ["t2w"], "classes": ["gland"], "prior": None}
    plan_cohort(small_cohort[0], tmp_path, folds=3, settings=TINY | frozen)
    trained = train_model(tmp_path, folds=[0], epochs=1, init=tiny_model)
    ours, theirs = (model.members[0].weights("main") for model in (trained.model, Model.load(tiny_model)))
    np.testing.assert_allclose(ours["encoder.0.0.0.weight"], theirs["encoder.0.0.0.weight"][:, [0, 3]], atol=1e-6)
    np.testing.assert_allclose(ours["head.weight"], theirs["head.weight"][:1], atol=1e-6)
    assert trained.validation.metrics["held_out"] is False


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("gunashekar2022", {"network.widths": (4, 4), "network.kernels": ((3, 3, 3),) * 2}),
        ("saha2020", {"crop.size": (24, 24, 8), "network.architecture": "seresnet"}),
        ("default", {"locator": None}),
    ],
)
def test_each_kind_of_plan_trains_and_validates(small_cohort, tmp_path, preset, settings):
    plan_cohort(small_cohort[0], tmp_path, preset=preset, folds=3, settings=TINY | settings)
    validation = train_model(tmp_path, folds=[0], epochs=4).validation
    assert not validation.failures
    assert {"gland", "lesion"} <= set(validation.figures["dice"])


def test_the_cache_follows_its_inputs_and_mends_itself(small_cohort, tmp_path):
    manifest, run = copied_cohort(small_cohort, tmp_path), tmp_path / "run"

    def entries(**settings):
        plan_cohort(manifest, run, folds=3, settings=TINY | settings)
        return {path: path.stat().st_mtime_ns for path in run.glob("cache/cases/*/main/images.npy")}

    first = entries()
    assert entries(seed=3) == first
    shutil.copy(file_of(manifest, "sim_train_001", "adc"), tmp_path / "adc")
    shutil.copy(tmp_path / "adc", file_of(manifest, "sim_train_001", "adc"))
    second = entries()
    assert (len(second), len(second.items() - first.items())) == (9, 1)
    damaged = next(iter(second))
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:500])
    entries()
    assert damaged.read_bytes() == whole
    assert not set(entries(spacing_mm=(2.5, 2.5, 4))) & set(second)


def test_planning_lists_every_problem_and_goes_on_without_cases_only_when_told(small_cohort, tmp_path):
    manifest = copied_cohort(small_cohort, tmp_path)
    broken = [
        file_of(manifest, *which)
        for which in (("sim_train_001", "adc"), ("sim_train_001", "gland"), ("sim_train_004", "t2w"))
    ]
    for path in broken:
        path.unlink()

    def plan(*more):
        return CliRunner().invoke(plan_command.app, ["-i", str(manifest), "-o", str(tmp_path / "run"), *more])

    checked, refused = plan("--check"), plan()
    assert (checked.exit_code, refused.exit_code) == (1, 2)
    assert all(str(path) in checked.output and str(path) in refused.output for path in broken)
    assert not (tmp_path / "run/plan.json").exists()
    assert plan("--skip-bad-cases").exit_code == 1
    fingerprint = Run(tmp_path / "run").fingerprint()
    assert (fingerprint.summary.cases, list(fingerprint.left_out)) == (7, ["sim_train_001", "sim_train_004"])


def test_a_cohort_without_labels_is_refused_with_the_remedy(small_cohort, tmp_path):
    (tmp_path / "scans.csv").write_text(f"case_id,t2w\na,{file_of(small_cohort[0], 'sim_train_000', 't2w')}\n")
    with pytest.raises(PcaunetError, match="Training needs gland, zones or lesion masks"):
        plan_cohort(tmp_path / "scans.csv", tmp_path / "run")


def test_edited_splits_that_leak_a_patient_are_refused(run):
    splits = json.loads((run / "splits.json").read_text())
    splits["folds"][0]["train"] += splits["folds"][0]["validation"][:1]
    (run / "splits.json").write_text(json.dumps(splits))
    with pytest.raises(PcaunetError, match="both trains and validates"):
        train_model(run, epochs=1)


def test_a_model_holds_no_pickle_path_or_case_id_and_notices_damage(tiny_run, tmp_path):
    model = shutil.copytree(tiny_run / "model", tmp_path / "moved")
    files = [path for path in model.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} <= {".json", ".safetensors", ".png"}
    assert not [path for path in files for text in (b"sim_train", bytes(tiny_run.parent)) if text in path.read_bytes()]
    weights = model / "fold_all/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(PcaunetError, match="damaged"):
        Model.load(model).members[0].weights("main")


def test_fold_all_and_numbered_folds_are_never_mixed(run):
    def folds_after_training(*folds):
        return [member.record.fold for member in train_model(run, folds=folds, epochs=1).model.members]

    assert [folds_after_training(0), folds_after_training("all"), folds_after_training(0)] == [["0"], ["all"], ["0"]]


def test_a_class_that_no_training_case_has_is_refused_before_training(small_cohort, tmp_path):
    manifest = copied_cohort(small_cohort, tmp_path)
    manifest.write_text(manifest.read_text("utf-8-sig").replace(",zones,", ",notes,", 1))
    plan_cohort(manifest, tmp_path / "run", folds=3, settings=TINY)
    edit_plan(tmp_path / "run", "classes", value=["gland", "pz", "tz"])
    with pytest.raises(PcaunetError, match="no training case with a pz label"):
        train_model(tmp_path / "run", epochs=1)


def test_planning_keeps_edited_folds_and_leaves_a_users_files_alone(small_cohort, run, tmp_path):
    edited = json.dumps({"folds": json.loads((run / "splits.json").read_text())["folds"][::-1]})
    (run / "splits.json").write_text(edited)
    plan_cohort(small_cohort[0], run, folds=3, settings=TINY)
    assert (run / "replaced/splits-1.json").read_text() == edited
    (tmp_path / "splits.json").write_text("mine")
    with pytest.raises(PcaunetError, match="in the way"):
        plan_cohort(small_cohort[0], tmp_path, folds=3, settings=TINY)


def test_a_model_cannot_be_fine_tuned_onto_itself(tiny_run):
    with pytest.raises(PcaunetError, match="copy"):
        train_model(tiny_run, folds="all", epochs=1, init=tiny_run / "model", restart=True)


def test_a_training_cases_own_lesion_is_not_in_the_prior_that_it_is_shown(tiny_run, tmp_path):
    run, model = Run(tiny_run), Model.load(tiny_run)
    plan, cached = model.plan, fill_cache(list(run.cases().values()), model.plan, run.cases_cache, None)
    network = locator_network(plan.locator.network).load_weights(model.members[0].weights("locator"))
    locator = Engine(network, plan.locator, plan.inference, choose_device("cpu"))
    before = main_inputs(cached, plan, locator, tmp_path / "before")

    case = cached["sim_train_000"]
    targets = {name: case.main.targets.volume(name).array for name in case.main.targets.names}
    healed = Stack.write(
        tmp_path / "healed.npy", targets | {"lesion": 0 * targets["lesion"]}, case.main.targets.grid, np.uint8
    )
    cached["sim_train_000"] = case.model_copy(update={"main": case.main.model_copy(update={"targets": healed})})
    after = main_inputs(cached, plan, locator, tmp_path / "after")

    def change(number):
        shown = [inputs.cases[number].context.volume("prior").array * inputs.prior.peak for inputs in (before, after)]
        return np.abs(shown[0] - shown[1]).max()

    assert change(0) < 0.001 < 0.05 < change(1)


def test_scores_are_calibrated_out_of_fold_until_a_fold_changes(run, small_cohort, monkeypatch):
    monkeypatch.setattr("pcaunet.evaluation.calibration.FEWEST_OF_EACH", 1)
    model, case = train_model(run, epochs=6).model, find_cases(small_cohort[1])[0]
    calibrated, raw = (Predictor(one).predict(case).detection for one in (model, replace(model, calibration=None)))
    assert (calibrated.calibrated, calibrated.threshold) == (True, model.calibration.threshold)
    assert calibrated.scores == pytest.approx(model.calibration.score(raw.scores), abs=1e-5)

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pcaunet.workflows.train.validate_fold", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_model(run, folds=[0], epochs=7)
    assert Model.load(run).calibration is None

import shlex
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from plan_builders import TINY, planned
from prediction_builders import rows_of
from typer.testing import CliRunner

from pcaunet import Model, PcaunetError, Predictor, find_cases, plan_cohort, train_model
from pcaunet.cli import predict as predict_command
from pcaunet.cohort.labels import read_labels
from pcaunet.model import BUNDLED_FOLDER
from pcaunet.planning.decisions import parse_settings
from pcaunet.preprocessing.prior import Prior
from pcaunet.tables import write_table
from pcaunet.training.start import Start

pytestmark = pytest.mark.usefixtures("no_training_pictures")
PICAI_IDS = {"ProstateX-0000": "11373_1001396", "ProstateX-0001": "10795_1000811"}
MAIN_ONLY = {key: value for key, value in TINY.items() if not key.startswith("locator.")}


def dice(ours, theirs):
    ours, theirs = ours.resampled(theirs.grid, "nearest").array > 0, theirs.array > 0
    return 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())


def test_it_is_small_knows_anatomy_alone_and_saw_no_simulated_scan():
    model = Model.load("bundled")
    assert sum(path.stat().st_size for path in BUNDLED_FOLDER.rglob("*") if path.is_file()) < 10e6
    assert (model.plan.channels, model.plan.classes, model.simulated) == (("t2w",), ("gland", "pz", "tz"), False)


def test_the_preset_still_gives_the_plan_that_it_was_trained_from():
    stored, fresh = Model.load("bundled").plan, planned(46, "anatomy", labelled=("gland", "pz", "tz"))
    assert fresh.model_dump(exclude={"reasons"}) == stored.model_dump(exclude={"reasons"})


def test_a_folder_named_bundled_comes_first(tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "bundled")
    monkeypatch.chdir(tmp_path)
    assert Model.load("bundled").simulated
    assert not Predictor().simulated


def test_raw_dicom_gives_anatomy_psa_density_and_dicom_objects_with_no_model_named(real_data, tmp_path):
    cohort, out = tmp_path / "cohort", tmp_path / "out"
    shutil.copytree(real_data / "dicom/prostatex/ProstateX-0000", cohort / "ProstateX-0000")
    (cohort / "psa.csv").write_text("case_id,psa\nProstateX-0000,8\n")
    result = CliRunner().invoke(predict_command.app, ["-i", str(cohort), "-o", str(out), "--dicom", "seg", "rtstruct"])
    assert result.exit_code == 0, result.output
    row = rows_of(out / "cases.csv")["ProstateX-0000"]
    assert (row["warnings"], row["lesion_count"], row["seen_in_training"]) == ("", "", "0")
    assert float(row["psa_density"]) == pytest.approx(8 / (float(row["pz_ml"]) + float(row["tz_ml"])), rel=1e-3)
    assert len(pydicom.dcmread(out / "ProstateX-0000/seg.dcm").SegmentSequence) == 3
    for said in (result.output, *((out / page).read_text() for page in ("index.html", "ProstateX-0000/report.html"))):
        assert "Lesions were not looked for" in said


def test_it_outlines_another_cohorts_glands_wherever_they_lie_in_the_scan(real_data):
    predictor, references = Predictor(), {case.case_id: case for case in find_cases(real_data / "picai_labels")}
    for case in find_cases(real_data / "dicom/prostatex"):
        scan = predictor.load(case)
        labels = read_labels(references[PICAI_IDS[case.case_id]], scan.t2w.grid)
        slices, rows, columns = scan.t2w.array.shape
        shifted = scan.t2w.resampled(scan.t2w.grid.cropped([(0, slices), (-110, rows - 110), (110, columns + 110)]))
        for t2w in (scan.t2w, shifted):
            gland = predictor.predict(replace(scan, images={"t2w": t2w})).gland
            # Two models drew these, and the gland's mask is the looser: see docs/anatomy.md.
            assert dice(gland, labels.zones) > 0.88
            assert dice(gland, labels.gland) > 0.82


def test_a_cohort_with_only_lesions_borrows_its_locator_and_zones_but_learns_neither(small_cohort, tmp_path):
    cases = find_cases(small_cohort[0])[:6]
    rows = [
        {"case_id": case.case_id, "cspca": int(case.cspca)}
        | {name: source.path for name, source in (case.images | case.labels).items() if name not in ("gland", "zones")}
        for case in cases
    ]
    write_table(tmp_path / "lesions.csv", rows, list(rows[0]))
    plan_cohort(tmp_path / "lesions.csv", tmp_path / "run", folds=3, settings=MAIN_ONLY)
    assert "anatomy model-labelled" in (tmp_path / "run/plan.html").read_text()
    trained = train_model(tmp_path / "run", folds=[0], epochs=1)

    (member,), bundled = trained.model.members, Model.load("bundled").members[0].weights("locator")
    assert all(np.array_equal(array, bundled[name]) for name, array in member.weights("locator").items())
    assert (trained.model.plan.classes, list(member.record.steps)) == (("lesion",), ["main"])
    assert Prior.from_arrays(member.weights("prior")).zone_cases == 4
    assert "gland" not in trained.validation.figures["dice"]

    together = Predictor([shutil.move(tmp_path / "run/model", tmp_path / "moved"), "bundled"]).predict(cases[0])
    assert together.detection and together.zones
    assert dice(together.gland, read_labels(cases[0], together.scan.t2w.grid).gland) > 0.6


@pytest.mark.parametrize("budget", ["cpu", "gpu"])
def test_it_starts_a_users_locator_or_the_error_says_how_to_plan_for_that(budget):
    bundled, plan = Model.load("bundled"), planned(settings={"budget": budget})
    start = Start(init=bundled)
    if budget == "gpu":
        with pytest.raises(PcaunetError, match="Plan again") as refusal:
            start.check(plan)
        advice = shlex.split(str(refusal.value).partition("Plan again with")[2])[1::2]
        plan = planned(settings={"budget": budget, **parse_settings(advice)})
    start.check(plan)
    started = start.locator_network(plan, plan.locator, "0").weights()
    assert all(np.array_equal(started[name], array) for name, array in bundled.members[0].weights("locator").items())

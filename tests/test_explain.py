import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from gradcam_builders import box_mask, member_run, small_plan
from sklearn.metrics import mutual_info_score
from typer.testing import CliRunner

from pcaunet import GradCAM, PcaunetError, Predictor, explain_model, find_cases
from pcaunet.cli.explain import app
from pcaunet.evaluation.heat_maps import THRESHOLDS, iou_curve, score_lost, similarity
from pcaunet.inference.attribution import Probe
from pcaunet.inference.sanity import Trial
from pcaunet.reporting.explanation import verdicts


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_iou_thresholds_the_min_max_normalised_map():
    heat, reference = np.array([10, 12.2, 16.2, 20]), np.array([0, 1, 0, 1])
    curve = dict(zip(THRESHOLDS, iou_curve(heat, reference, missed_voxels=1), strict=True))
    assert (curve[0], curve[0.25], curve[0.65]) == (2 / 4, 1 / 4, 1 / 3)
    assert not iou_curve(np.zeros(4), reference).any()


def test_mutual_information_equals_scikit_learns():
    first, noise = np.random.default_rng(0).integers(32, size=(2, 4, 20, 20))
    second = np.where(noise % 2, first, noise)
    expected_bits = mutual_info_score(first.ravel(), second.ravel()) / np.log(2)
    assert similarity(first, second)["mutual_information"] == pytest.approx(expected_bits)


def test_a_cold_background_does_not_make_two_small_maps_alike():
    first, second = np.zeros((2, 16, 64, 64))
    first[7:9, 10:16, 10:16] = second[7:9, 40:46, 40:46] = 1
    assert similarity(first, second)["ssim"] > 0.9
    assert similarity(first, second)["ssim_hot"] < 0.01
    assert similarity(first, 3 * first)["ssim_hot"] == pytest.approx(1)


def test_the_score_lost_is_the_area_over_the_curve():
    assert score_lost(np.array([0.9, 0.5, 0.1]), (1, 2)) == pytest.approx(0.4)


def test_randomisation_changes_the_named_layers_of_a_copy():
    probe = Probe.of(member_run(small_plan()), "lesion")
    before = probe.network.weights()
    alone, both = (probe.randomised(layers, 5).network.weights() for layers in (["encoder.1"], ["head", "encoder.1"]))
    changed = {name for name in before if not np.array_equal(before[name], alone[name])}
    assert changed == {"encoder.1.0.0.weight", "encoder.1.1.0.weight"}
    assert all(np.array_equal(alone[name], both[name]) for name in changed)
    assert all(np.array_equal(before[name], array) for name, array in probe.network.weights().items())


def test_deletion_takes_the_hottest_voxels_up_to_the_explained_volume():
    run = member_run(small_plan())
    lesion, hot = box_mask(run.grid, *np.s_[1:3, 4:8, 4:8]), box_mask(run.grid, *np.s_[1:3, 6:10, 4:8]).array
    curve = Trial(GradCAM(), [Probe.of(run, "lesion")], {"lesion": lesion}).deletion_curve(hot.astype(float))
    scores = [run.engine.probabilities(run.inputs * kept)[1][lesion.array > 0].mean() for kept in (1, 1 - hot)]
    assert curve[[0, -1]] == pytest.approx(scores, rel=1e-4)
    assert scores[0] != pytest.approx(scores[1], rel=1e-2)


def test_the_documented_hook_runs_and_hooks_change_no_mask(tiny_model, small_cohort, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "gradcam.md").read_text()
    monkeypatch.chdir(shutil.copytree(small_cohort[1].parent, tmp_path / "work"))
    Path("run").symlink_to(tiny_model.parent)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    hooked, plain = names["prediction"], Predictor(tiny_model).predict(find_cases(small_cohort[1])[0])
    assert hooked.notes["without_adc"]["largest_loss"] == hooked.maps["without_adc"].array.max() > 0
    assert names["heat"].grid == plain.scan.t2w.grid
    for mask in (lambda one: one.gland, lambda one: one.zones, lambda one: one.detection.detection_map):
        np.testing.assert_array_equal(mask(hooked).array, mask(plain).array)


@pytest.fixture(scope="module")
def explained(tiny_model, small_cohort, tmp_path_factory):
    """The command, on a case with a second reference, one without labels, and one whose file is missing."""
    folder = tmp_path_factory.mktemp("explain")
    first, second, third = find_cases(small_cohort[1])
    rows = [
        {"case_id": case.case_id} | {name: source.path for name, source in case.images.items()}
        for case in (first, second, third)
    ]
    rows[0] |= {name: first.labels[name].path for name in ("gland", "lesion")}
    rows[0]["lesion:<b>histology"] = first.labels["gland"].path
    rows[2]["adc"] = folder / "gone.nii.gz"
    with (folder / "cohort.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    ran = CliRunner().invoke(app, ["-i", f"{folder}/cohort.csv", "-m", str(tiny_model), "-o", f"{folder}/out"])
    return folder, ran, json.loads((folder / "out" / "metrics.json").read_text())


def test_a_bad_case_fails_alone(explained):
    _, ran, metrics = explained
    assert ran.exit_code == 1
    assert list(metrics["failed"]) == ["sim_test_002"]
    assert metrics["gland"]["peak"]["predicted"]["inside"]["cases"] == 2


def test_the_reported_iou_follows_from_the_written_map(explained, small_cohort):
    folder, _, metrics = explained
    case = find_cases(small_cohort[1])[0]
    heat = sitk.ReadImage(folder / "out" / "cases" / case.case_id / "gradcam_gland.nii.gz")
    hot, gland = (
        sitk.GetArrayFromImage(heat) > 0.2,
        sitk.GetArrayFromImage(sitk.ReadImage(case.labels["gland"].path)) > 0,
    )
    expected = (hot & gland).sum() / (hot | gland).sum()
    assert metrics["gland"]["iou"]["gland"]["0.20"]["value"] == pytest.approx(expected) != 0
    rows = read_rows(folder / "out" / "measurements.csv")
    (row,) = (row for row in rows if (row["test"], row["series"], row["step"]) == ("iou", "gland", "0.20"))
    assert float(row["value"]) == pytest.approx(expected)
    assert set(metrics["lesion"]["iou"]) == {"lesion", "lesion:<b>histology"}


def test_a_trained_models_map_depends_on_its_weights_and_marks_what_matters(explained):
    tests = explained[2]["gland"]
    for measure in ("ssim", "ssim_hot", "mutual_information"):
        assert list(tests[measure]["cumulative"]) == ["none", "head", "decoder.0", "encoder.1", "encoder.0"]
        assert tests[measure]["model"]["all"]["value"] < 0.9 * tests[measure]["cumulative"]["none"]["value"]
    assert all(tests["score_lost"][rival]["lead"]["value"] > 0 for rival in ("shifted", "random"))


def test_each_verdict_can_fail(explained):
    tests = json.loads(json.dumps(explained[2]["gland"]))
    tests["peak"]["predicted"]["inside"]["value"] = 0.5
    tests["ssim_hot"]["model"]["all"]["value"] = 0.9
    tests["score_lost"]["shifted"]["lead"]["low"] = -0.01
    assert [passed for passed, _ in verdicts(tests)] == [False] * 3


def test_the_page_keeps_text_as_text_and_names_its_caveats(explained):
    page = (explained[0] / "out" / "report.html").read_text()
    assert "&lt;b&gt;histology" in page and "<b>histology" not in page
    assert "trained on simulated scans" in page and "1 of 3 cases failed" in page


def test_a_rerun_computes_only_what_changed(explained, tiny_model, tmp_path, monkeypatch):
    output, loaded, load = shutil.copytree(explained[0] / "out", tmp_path / "out"), [], Predictor.load
    monkeypatch.setattr(Predictor, "load", lambda self, case: loaded.append(case.case_id) or load(self, case))
    monkeypatch.setattr("pcaunet.workflows.explain.write_explanation_page", lambda *_: None)
    explain_model(explained[0] / "cohort.csv", tiny_model, output)
    assert loaded == ["sim_test_002"]
    assert json.loads((output / "metrics.json").read_text()) == explained[2]
    explain_model(explained[0] / "cohort.csv", tiny_model, output, classes=["pz"], max_cases=1)
    assert loaded[1:] == ["sim_test_000"]
    assert [path.name for path in (output / "cases" / "sim_test_000").glob("*.nii.gz")] == ["gradcam_pz.nii.gz"]


def test_an_evaluations_folder_is_not_overwritten(tiny_model, small_cohort, tmp_path):
    (tmp_path / "metrics.json").write_text("{}")
    with pytest.raises(PcaunetError, match="folder of its own"):
        explain_model(small_cohort[1], tiny_model, tmp_path)

import csv
import json
import logging
import shutil
import signal
from dataclasses import replace

import numpy as np
import picai_eval
import pytest
import SimpleITK as sitk
from evaluation_builders import GRID, mask, painted
from numpy import s_
from PIL import Image
from typer.testing import CliRunner

from pcaunet.cli.evaluate import app
from pcaunet.cohort.case import ReadOptions
from pcaunet.errors import PcaunetError
from pcaunet.evaluation.evaluate import evaluate_predictions
from pcaunet.tables import write_table

GLAND, LESION, STRAY = s_[1:7, 2:22, 2:22], s_[2:4, 4:10, 4:10], s_[5:7, 14:20, 14:20]
MAPS = {"a": painted((LESION, 0.9)), "b.1": painted((LESION, 0.4)), "c é": painted((STRAY, 0.6)), "d": painted()}
TRUTH = {"a": mask(LESION), "b.1": mask(LESION), "c é": mask(), "d": mask()}
AUROC, AP = 3 / 4, (1 + 2 / 3) / 2


def write(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(volume.to_sitk(), path)
    return path


def write_reference(folder, **columns):
    rows = [
        {"case_id": case}
        | {
            name: write(own[case], folder / f"{case}-{number}.mha").name
            for number, (name, own) in enumerate(columns.items())
        }
        for case in reversed(TRUTH)
    ]
    write_table(folder / "cohort.csv", rows, list(rows[0]))
    return folder / "cohort.csv"


def write_flat(folder, maps, name="{}.nii.gz"):
    for case, volume in maps.items():
        write(volume, folder / name.format(case))
    return folder


@pytest.fixture
def reference(tmp_path):
    return write_reference(tmp_path / "labels", gland=dict.fromkeys(TRUTH, mask(GLAND)), lesion=TRUTH)


@pytest.fixture
def ours(tmp_path):
    for case, found in MAPS.items():
        folder = tmp_path / "out" / case
        write(found, folder / "detection_map.nii.gz")
        write(found.with_array(found.array >= 0.5), folder / "lesions.nii.gz")
        write(mask(s_[1:7, 2:22, 2:12]), folder / "gland.nii.gz")
        (folder / "case.json").write_text('{"simulated": false, "seen_in_training": false}')
    return tmp_path / "out"


@pytest.fixture
def run(monkeypatch):
    log = logging.getLogger("pcaunet")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments), "--bootstraps=20"])


def metrics_of(predictions, reference, **options):
    return evaluate_predictions(predictions, reference, bootstraps=0, plots=False, **options).metrics


def ranking(metrics, group="detection"):
    return pytest.approx((metrics[group]["auroc"]["value"], metrics[group]["ap"]["value"]))


def test_the_command_writes_figures_a_table_and_plots_and_marks_what_they_rest_on(run, ours, reference):
    (ours / "a" / "case.json").write_text('{"simulated": true, "seen_in_training": true}')
    done = run("-i", ours, "-r", reference)
    metrics = json.loads((ours / "evaluation" / "metrics.json").read_bytes())
    assert done.exit_code == 0
    assert ranking(metrics) == (AUROC, AP)
    assert (metrics["dice"]["gland"]["value"], metrics["dice"]["lesion"]["value"]) == pytest.approx((2 / 3, 1 / 2))
    assert metrics["detection"]["ap"]["low"] < AP < metrics["detection"]["ap"]["high"]
    assert (metrics["simulated"], metrics["held_out"]) == (True, False)
    assert ranking(metrics["held_out_only"]) == (1 / 2, 1 / 2)
    assert "SIMULATED" in done.output and "NOT HELD OUT: 1 of 4" in done.output
    with (ours / "evaluation" / "case_metrics.csv").open(encoding="utf-8-sig") as file:
        rows = {row["case_id"]: row for row in csv.DictReader(file)}
    assert (rows["a"]["lesion_hits"], rows["a"]["simulated"], rows["c é"]["lesion_false_positives"]) == (
        "1",
        "True",
        "1",
    )
    for curve in ("roc", "pr", "froc"):
        with Image.open(ours / "evaluation" / f"{curve}.png") as picture:
            assert "SIMULATED" in picture.text["Description"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda case: shutil.rmtree(case), "no prediction"),
        (lambda case: (case / "gland.nii.gz").unlink(), "lacks gland"),
        (lambda case: (case / "detection_map.nii.gz").write_bytes(b""), "empty"),
        (lambda case: (case / "case.json").write_text("{"), "record"),
        (lambda case: (case / "case.json").write_text('{"status": "failed", "message": "no DWI"}'), "no DWI"),
        (lambda case: write(MAPS["a"], case / "detection_map.mha"), "second detection_map"),
        (lambda case: (case.parent / "cases.csv").write_text("case_id,status,message\na,failed,no ADC"), "no ADC"),
    ],
)
def test_a_case_without_a_usable_prediction_counts_against_the_result(ours, reference, damage, cause):
    damage(ours / "a")
    metrics = metrics_of(ours, reference)
    assert list(metrics["failed"]) == ["a"] and cause in metrics["failed"]["a"]
    assert metrics["dice"]["gland"]["value"] == pytest.approx(3 / 4 * 2 / 3)
    assert ranking(metrics) == (1 / 4, 1 / 4)


@pytest.mark.parametrize("name", ["{}.nii.gz", "{}_detection_map.nrrd", "{}/detection_map.mha"])
def test_another_tools_maps_pair_up_by_id(tmp_path, reference, name):
    metrics = metrics_of(write_flat(tmp_path / "other", MAPS | {"0": MAPS["d"]}, name), reference)
    assert ranking(metrics) == (AUROC, AP)
    assert "1 predictions have no case in the reference, such as 0." in metrics["notes"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda volume: volume.turned_towards(np.eye(3)[:, [2, 0, 1]] * (1, -1, 1)), (AUROC, AP)),
        (lambda volume: volume.resampled(GRID.with_spacing((0.25, 0.25, 3.0)), "nearest"), (AUROC, AP)),
        (lambda volume: volume.cropped([[4, 8], [12, 24], [12, 24]]), (1 / 4, 0)),
    ],
    ids=["turned", "finer", "cropped beside the lesions"],
)
def test_maps_on_another_grid_are_placed_by_position_and_lose_no_lesion(tmp_path, reference, change, expected):
    metrics = metrics_of(write_flat(tmp_path / "other", {case: change(MAPS[case]) for case in MAPS}), reference)
    assert (metrics["failed"], metrics["counts"]["detection"]["lesions"]) == ({}, 2)
    assert ranking(metrics) == expected


def test_a_reference_on_a_sub_box_hides_no_false_positive(tmp_path):
    boxed = {case: lesion.cropped([[1, 5], [2, 12], [2, 12]]) for case, lesion in TRUTH.items()}
    metrics = metrics_of(write_flat(tmp_path / "other", MAPS), write_reference(tmp_path / "labels", lesion=boxed))
    assert ranking(metrics) == (AUROC, AP)


def test_a_map_of_the_right_size_in_the_wrong_place_is_not_guessed_at(tmp_path, reference):
    moved = painted((LESION, 0.9), grid=replace(GRID, origin_mm=(-5.0, 4.0, 20.0)))
    folder = write_flat(tmp_path / "other", MAPS | {"a": moved})
    assert "--labels-by-index" in metrics_of(folder, reference)["failed"]["a"]
    assert ranking(metrics_of(folder, reference, options=ReadOptions(labels_by="index"))) == (AUROC, AP)


def test_each_reference_gets_its_own_figures(tmp_path, ours):
    histology = {"lesion:histology": TRUTH | {"c é": mask(STRAY)}}
    metrics = metrics_of(ours, write_reference(tmp_path / "labels", lesion=TRUTH, **histology))
    assert ranking(metrics) == (AUROC, AP)
    assert ranking(metrics, "detection:histology") == (1, 1)
    assert metrics["dice"]["lesion:histology"]["value"] == pytest.approx(2 / 3)


def test_flat_files_are_glands_where_the_reference_has_no_lesions(tmp_path):
    glands = dict.fromkeys(TRUTH, mask(GLAND))
    metrics = metrics_of(write_flat(tmp_path / "other", glands), write_reference(tmp_path / "labels", gland=glands))
    assert metrics["dice"]["gland"]["value"] == 1 and "detection" not in metrics


def test_two_runs_are_compared_and_a_failure_in_either_gives_exit_1(run, tmp_path, ours, reference):
    fading = {case: found.with_array(found.array * (1 - np.arange(24) // 7 % 2 / 4)) for case, found in MAPS.items()}
    del fading["d"]
    other = write_flat(tmp_path / "other", fading)
    assert "probability map" in metrics_of(other, reference)["failed"]["a"]
    done = run("-i", ours, "-r", reference, "--against", other, "--flat=probability", "-o", tmp_path / "both")
    metrics = json.loads((tmp_path / "both" / "metrics.json").read_bytes())
    assert done.exit_code == 1 and "case d in" in done.output
    assert ranking(metrics["against"]) == (1 / 4, 1 / 2)
    assert ranking(metrics["difference"]) == (AUROC - 1 / 4, AP - 1 / 2)


def test_only_the_chosen_label_values_count_as_lesion(run, tmp_path, ours):
    graded = TRUTH | {"a": painted((LESION, 3), dtype=np.uint8)}
    run("-i", ours, "-r", write_reference(tmp_path / "labels", lesion=graded), "--lesion-values", "2, 3")
    assert ranking(json.loads((ours / "evaluation" / "metrics.json").read_bytes())) == (1, 1)


def test_an_unusable_call_names_its_cause(tmp_path, reference):
    glands = write_reference(tmp_path / "glands", gland=dict.fromkeys(TRUTH, mask(GLAND)))
    maps = write_flat(tmp_path / "maps", MAPS, "{}/detection_map.mha")
    (tmp_path / "empty").mkdir()
    for predictions, cohort, cause in [
        (tmp_path / "absent", reference, "is not a folder"),
        (tmp_path / "empty", reference, "holds no predictions"),
        (write_flat(tmp_path / "renamed", MAPS, "x{}.mha"), reference, "it has 'xa', the reference 'a'"),
        (maps, glands, "labels only gland"),
        (maps, write_flat(tmp_path / "scans", MAPS), "has no labels"),
    ]:
        with pytest.raises(PcaunetError, match=cause):
            evaluate_predictions(predictions, cohort)


def test_figures_on_real_picai_labels_equal_picai_evals(tmp_path, real_data):
    labels = real_data / "picai_labels"
    names = ["10000_1000000", "10005_1000005", "10008_1000008", "10012_1000012", "10013_1000013", "10019_1000019"]
    maps, truth = ([labels / kind / f"{name}.nii.gz" for name in names] for kind in ("lesion_ai", "lesion"))
    rows = [{"case_id": name, "lesion": path} for name, path in zip(names, truth, strict=True)]
    write_table(tmp_path / "cohort.csv", rows, ["case_id", "lesion"])
    peer = picai_eval.evaluate(maps, truth, num_parallel_calls=1)
    found = metrics_of(labels / "lesion_ai", tmp_path / "cohort.csv", output=tmp_path)["detection"]
    assert (found["auroc"]["value"], found["ap"]["value"]) == pytest.approx((peer.auroc, peer.AP), abs=1e-9)


def test_a_stored_failure_names_no_folder(tmp_path, caplog):
    reference = write_reference(tmp_path / "Quillfeather", lesion=TRUTH)
    (reference.parent / "a-0.mha").write_bytes(b"")
    result = evaluate_predictions(write_flat(tmp_path / "maps", MAPS), reference, bootstraps=0, plots=False)
    assert "a-0.mha" in result.failures["a"] and "Quillfeather" in caplog.text
    assert not any("Quillfeather" in path.read_text() for path in (tmp_path / "maps/evaluation").iterdir())

import errno
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from prediction_builders import contents, copy_cohort, rows_of

from pcaunet import HookResult, PcaunetError, Predictor, find_cases, predict_cohort
from pcaunet.inference import ledger
from pcaunet.inference.shards import Shard
from pcaunet.reporting import case_files

MASKS = {"gland.nii.gz", "zones.nii.gz", "lesions.nii.gz", "detection_map.nii.gz", "case.json"}


@pytest.fixture
def cohort(small_cohort, tmp_path):
    return copy_cohort(small_cohort, tmp_path / "cohort")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def predict(cohort, out, tiny_model):
    def run(cohort=cohort, output=out, models=tiny_model, **options):
        return predict_cohort(cohort, output, models, **{"masks_only": True} | options)

    return run


@dataclass
class Raises:
    """A hook that raises at one case."""

    case_id: str
    error: type

    def __call__(self, prediction, runs):
        if prediction.scan.case_id == self.case_id:
            raise self.error("Secret^Name")
        return HookResult()


def test_files_hold_the_predictors_result_on_the_t2w_grid(predict, cohort, out, tiny_model):
    assert not predict(masks_only=False, gradcam=True).failures
    maps = {f"{name}.nii.gz" for name in ("lesion_probability", "uncertainty", "prior", "gradcam_lesion")}
    assert set(contents(out / "b")) == MASKS | maps | {"report.html"}
    assert "./b/report.html" in (out / "index.html").read_text()
    t2w = nibabel.load(cohort.parent / "scan1/t2w.nii.gz")
    for path in (out / "b").glob("*.nii.gz"):
        image = nibabel.load(path)
        assert image.shape == t2w.shape
        assert np.allclose(image.affine, t2w.affine, atol=1e-3)
        assert b"SIMULATED" in image.header["descrip"].item()
    assert b"uncalibrated" in nibabel.load(out / "b/detection_map.nii.gz").header["descrip"].item()
    expected = Predictor(tiny_model).predict(find_cases(cohort)[1])
    gland = sitk.ReadImage(out / "b/gland.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(gland), expected.on_t2w(expected.gland).array)
    gland_ml = sitk.GetArrayFromImage(gland).sum() * np.prod(gland.GetSpacing()) / 1000
    assert float(rows_of(out / "cases.csv")["b"]["psa_density"]) == pytest.approx(6 / gland_ml, rel=1e-4)

    assert not predict().skipped
    assert set(contents(out / "b")) == MASKS
    assert not (out / "index.html").exists()


def test_a_rerun_reads_no_unchanged_file_and_a_touched_one_once(predict, cohort, out, monkeypatch):
    predict()
    before, read, file_hash = contents(out), [], ledger.file_hash
    monkeypatch.setattr(ledger, "file_hash", lambda path: read.append(path) or file_hash(path))
    touched = cohort.parent / "scan1/adc.nii.gz"
    os.utime(touched, (1, 1))
    for _ in range(2):
        assert predict().skipped == ("a", "b", "c")
    assert [path for path in read if path.suffix != ".csv"] == [touched]
    assert contents(out) == before


def test_moved_folders_stay_current(predict, cohort, out, tmp_path):
    predict()
    moved = cohort.parent.rename(tmp_path / "moved") / cohort.name
    assert predict(moved, out.rename(tmp_path / "elsewhere")).skipped == ("a", "b", "c")


def _other_scan_with_the_old_time(cohort, out):
    path = cohort.parent / "scan1/hbv.nii.gz"
    stat = path.stat()
    sitk.WriteImage(sitk.ReadImage(path) * 2, path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CHANGES = {
    "scan": _other_scan_with_the_old_time,
    "psa": lambda cohort, out: cohort.write_text(cohort.read_text().replace(",6\n", ",60\n")),
    "lost mask": lambda cohort, out: (out / "b/zones.nii.gz").unlink(),
    "cut mask": lambda cohort, out: os.truncate(out / "b/gland.nii.gz", 100),
    "lost record": lambda cohort, out: (out / "b/case.json").unlink(),
    "cut record": lambda cohort, out: os.truncate(out / "b/case.json", 100),
    "cut ledger": lambda cohort, out: os.truncate(out / "b" / ledger.LEDGER, 10),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_rerun_redoes_only_what_changed_or_is_damaged(predict, cohort, out, tmp_path, change):
    predict()
    CHANGES[change](cohort, out)
    assert predict().skipped == ("a", "c")
    predict(output=tmp_path / "fresh")
    assert contents(tmp_path / "fresh").items() <= contents(out).items()


def test_another_model_hook_or_release_redoes_every_case(predict, tiny_model, monkeypatch):
    predict()
    changed = {"models": [tiny_model, tiny_model]}
    assert not predict(**changed).skipped
    changed["hooks"] = [Raises("nobody", ValueError)]
    assert not predict(**changed).skipped
    assert len(predict(**changed).skipped) == 3
    monkeypatch.setattr("pcaunet.inference.results.__version__", "99")
    assert not predict(**changed).skipped


def test_a_case_that_now_fails_loses_its_old_result_and_recovers(predict, cohort, out):
    predict()
    before, path = contents(out), cohort.parent / "scan1/adc.nii.gz"
    whole = path.read_bytes()
    path.write_bytes(whole[:500])
    assert list(predict().failures) == ["b"]
    assert set(contents(out / "b")) == {"case.json"}
    rows = rows_of(out / "cases.csv")
    assert [row["status"] for row in rows.values()] == ["ok", "failed", "ok"]
    assert "(adc.nii.gz)" in rows["b"]["message"]
    assert rows["b"]["gland_ml"] == ""
    path.write_bytes(whole)
    assert predict().skipped == ("a", "c")
    assert contents(out) == before


def test_an_unexpected_error_fails_one_case_and_its_text_is_not_stored(predict, out):
    failures = predict(hooks=[Raises("a", ZeroDivisionError)]).failures
    assert list(failures) == ["a"]
    assert "ZeroDivisionError" in failures["a"]
    assert "Secret" not in (out / "cases.csv").read_text() + (out / "a/case.json").read_text()


def test_the_users_files_and_edits_survive(predict, out):
    predict()
    edits = {"a/notes.txt": "mine", "a/gland.nii.gz": "corrected", "cases.csv": "with a reader's column"}
    for name, text in edits.items():
        (out / name).write_text(text)
    assert not predict().failures
    kept = ("a/notes.txt", "a/replaced/1-gland.nii.gz", "replaced/1-cases.csv")
    assert [(out / name).read_text() for name in kept] == list(edits.values())


def test_a_foreign_file_in_the_way_is_left_alone(predict, out):
    (out / "b").mkdir(parents=True)
    (out / "b/gland.nii.gz").write_text("an expert's")
    (out / "c").write_text("not a folder")
    (out / "cases.csv").write_text("mine")
    with pytest.raises(PcaunetError, match=r"did not write.*cases\.csv"):
        predict()
    (out / "cases.csv").rename(out / "mine.csv")
    before = contents(out)
    assert list(predict().failures) == ["b", "c"]
    assert before.items() <= contents(out).items()
    assert os.listdir(out / "b") == ["gland.nii.gz"]  # noqa: PTH208


def test_results_never_become_inputs(predict, cohort, small_cohort, tmp_path):
    folder = cohort.parent
    cohort.unlink()
    for output in (folder, folder / "scan1"):
        with pytest.raises(PcaunetError, match="among the cohort's own files"):
            predict(folder, output)
    before = find_cases(folder)
    predict(folder, folder / "predictions")
    assert find_cases(folder) == before
    manifest = copy_cohort(small_cohort, tmp_path / "named", ["scan0"])
    with pytest.raises(PcaunetError, match="among the cohort's own files"):
        predict(manifest, manifest.parent)


def test_cases_of_another_cohort_are_kept_but_not_listed(predict, cohort, out, caplog):
    predict()
    cohort.write_text("\n".join(cohort.read_text().splitlines()[:-1]))
    predict()
    assert list(rows_of(out / "cases.csv")) == ["a", "b"]
    assert set(contents(out / "c")) == MASKS
    assert "another cohort" in caplog.text


def test_a_damaged_model_or_an_unknown_device_loses_nothing(predict, out, tiny_model, tmp_path):
    predict()
    before, model = contents(out), shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(model / "fold_all/weights.safetensors", 100)
    for options, message in (({"models": model}, "damaged"), ({"device": "abacus"}, "not a device")):
        with pytest.raises(PcaunetError, match=message):
            predict(masks_only=False, **options)
        assert contents(out) == before


def test_a_stopped_run_does_not_show_old_results_as_new(predict, out):
    predict()
    with pytest.raises(KeyboardInterrupt):
        predict(hooks=[Raises("a", KeyboardInterrupt)])
    rows = rows_of(out / "cases.csv")
    assert (rows["a"]["status"], rows["a"]["gland_ml"]) == ("failed", "")
    # Cases that were under way may have been redone; only those may stand as done.
    untouched = predict().skipped
    assert "a" in untouched
    assert {case_id for case_id, row in rows.items() if row["status"] == "failed"} == set(untouched)


def test_a_full_disk_stops_the_run_and_keeps_finished_cases(predict, out, monkeypatch):
    write = case_files.CaseFiles.write

    def write_until_full(self, case, prediction, folder):
        summary = write(self, case, prediction, folder)
        if case.case_id != "a":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return summary

    with monkeypatch.context() as patch:
        patch.setattr(case_files.CaseFiles, "write", write_until_full)
        with pytest.raises(PcaunetError, match="No space left"):
            predict()
    assert list(rows_of(out / "unfinished.csv")) == ["b", "c"]
    assert len(list(out.rglob("gland.nii.gz"))) == 1
    assert predict().skipped == ("a",)


def test_a_folder_is_old_new_or_visibly_incomplete_wherever_its_replacement_stops(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def put(folder, version, names):
        paths = [tmp_path / name for name in names]
        for path in paths:
            path.write_text(version)
        ledger.OwnedFolder(folder).replace({path: ledger.file_hash(path) for path in paths}, {})

    def stopping(function, steps):
        def step(*arguments, **options):
            if next(steps, None) is None:
                raise Killed
            return function(*arguments, **options)

        return step

    for allowed in range(12):
        folder, steps = tmp_path / str(allowed), iter(range(allowed))
        put(folder, "old", ["old", "both", "last"])
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, stopping(getattr(Path, name), steps))
            try:
                put(folder, "new", ["both", "new", "last"])
                finished = True
            except Killed:
                finished = False
        versions = {name: (folder / name).read_text() for name in contents(folder)}
        assert len(set(versions.values())) <= 1
        assert len(versions) == 3 or not ("last" in versions or ledger.OwnedFolder(folder).is_whole)
        put(folder, "third", ["last"])
        assert set(os.listdir(folder)) == {"last", ledger.LEDGER}  # noqa: PTH208
    assert finished


def test_shards_merge_to_the_files_of_a_single_run(predict, cohort, out, tmp_path):
    (cohort.parent / "scan2/t2w.nii.gz").unlink()
    first = predict(shard="1/2", masks_only=False)
    assert ([case.case_id for case in first.cases], list(first.failures)) == (["a", "c"], ["c"])
    assert list(rows_of(out / "unfinished.csv")) == ["b"]
    assert not predict(shard=(2, 2), masks_only=False).failures
    predict(output=tmp_path / "single", masks_only=False)
    assert contents(out) == contents(tmp_path / "single")


@pytest.mark.parametrize("first", [0, 1])
def test_shards_counted_from_0_or_1_cover_each_case_once(first):
    parts = [Shard.parse(f"{number}/3").of(range(10)) for number in range(first, first + 3)]
    assert sorted(case for part in parts for case in part) == list(range(10))


@pytest.mark.parametrize("text", ["3/2", "1/0", "-1/2", "1", "a/b"])
def test_an_impossible_shard_is_refused(text):
    with pytest.raises(PcaunetError, match="not a shard"):
        Shard.parse(text)


def test_a_second_run_on_the_folder_is_refused_but_another_shard_is_not(predict, out, tmp_path):
    @dataclass
    class StartsOthers:
        def __call__(self, prediction, runs):
            if prediction.scan.case_id == "a":
                with pytest.raises(PcaunetError, match="another process"):
                    predict(hooks=[self], shard="1/2")
                assert not predict(hooks=[self], shard="2/2").failures
            return HookResult()

    result = predict(hooks=[StartsOthers()], shard="1/2")
    assert not result.failures
    assert not result.unfinished
    assert list(rows_of(out / "cases.csv")) == ["a", "b", "c"]


def test_ids_stay_text(predict, small_cohort, out, tmp_path):
    case_ids = ["<b>x", "=1+1", "007", "Müller, 7 #?"]
    assert not predict(copy_cohort(small_cohort, tmp_path / "odd", case_ids), masks_only=False).failures
    assert [json.loads((out / name / "case.json").read_bytes())["case_id"] for name in case_ids] == case_ids
    assert list(rows_of(out / "cases.csv")) == ["<b>x", "'=1+1", "007", "Müller, 7 #?"]
    for page in (out / "index.html", out / "<b>x/report.html"):
        assert "<b>x" not in page.read_text()
        assert "&lt;b&gt;x" in page.read_text()

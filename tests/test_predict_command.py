import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prediction_builders import contents, copy_cohort, rows_of, start_python
from typer.testing import CliRunner

from pcaunet import predict_cohort
from pcaunet.cli.predict import app

HEAVY = ("torch", "pandas", "matplotlib", "highdicom", "sklearn", "skimage", "jinja2", "batchgenerators")
TELLING_IMPORTS = f"""
import atexit, json, sys
from pcaunet.cli.predict import app
atexit.register(lambda: print(json.dumps([name for name in {HEAVY} if name in sys.modules])))
app()
"""


@pytest.fixture
def invoke(monkeypatch):
    monkeypatch.setattr(logging.getLogger("pcaunet"), "handlers", [])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def test_exit_codes_and_what_the_command_says(invoke, small_cohort, tiny_model, tmp_path):
    cohort, out = copy_cohort(small_cohort, tmp_path, "ab"), tmp_path / "out"
    arguments = ("-i", cohort, "-o", out, "--masks-only", "-m", tiny_model, tiny_model)
    result = invoke(*arguments)
    assert result.exit_code == 0
    assert "SIMULATED" in result.output
    assert "uncalibrated" in result.output
    assert rows_of(out / "cases.csv")["a"]["model"].count("+") == 1
    (tmp_path / "scan0/t2w.nii.gz").write_bytes(b"")
    result = invoke(*arguments)
    assert result.exit_code == 1
    assert f"case a: the file is empty ({tmp_path / 'scan0/t2w.nii.gz'})" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stray"], "neither a model"),
        (["--dicom", "seg", "rtstruct"], "no case has its T2W as DICOM"),
        (["--dicom", "pdf"], "no DICOM object"),
        (["--shard", "5/4"], "not a shard"),
        (["--gradcam-layer", "encoder.9"], "no layer"),
        (["-m", "nowhere"], "no trained model"),
    ],
)
def test_an_unusable_call_exits_with_2_and_writes_nothing(
    invoke, small_cohort, tiny_model, tmp_path, arguments, message
):
    result = invoke("-i", small_cohort[1], "-o", tmp_path / "out", "-m", tiny_model, *arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (tmp_path / "out").exists()


def test_sigterm_keeps_finished_cases_and_reruns_import_only_what_they_need(small_cohort, tiny_model, tmp_path):
    cohort, out = copy_cohort(small_cohort, tmp_path, "abcdefghijkl"), tmp_path / "out"
    (tmp_path / "scan1/adc.nii.gz").write_bytes(b"")
    arguments = ("-i", cohort, "-o", out, "-m", tiny_model, "--masks-only")
    stop_midway = """
import os, signal
from pcaunet.inference.predictor import Predictor
def predict(self, scan, predict=Predictor.predict):
    if scan.case_id == "f":
        os.kill(os.getpid(), signal.SIGTERM)
    return predict(self, scan)
Predictor.predict = predict
"""
    process = start_python(stop_midway + TELLING_IMPORTS, *arguments)
    said, complained = process.communicate(timeout=300)
    assert (process.returncode, json.loads(said.splitlines()[-1])) == (128 + signal.SIGINT, ["torch"])
    assert "Finished work is kept" in complained
    assert "Traceback" not in complained
    done = [case_id for case_id, row in rows_of(out / "cases.csv").items() if row["status"] == "ok"]
    assert "a" in done
    assert "l" in rows_of(out / "unfinished.csv")
    assert list(predict_cohort(cohort, out, tiny_model, masks_only=True).skipped) == done

    process = start_python(TELLING_IMPORTS, *arguments)
    said, _ = process.communicate(timeout=300)
    assert (process.returncode, json.loads(said.splitlines()[-1])) == (1, [])


def test_torchrun_splits_the_cohort_and_a_bad_case_stops_no_other_rank(small_cohort, tiny_model, tmp_path):
    cohort = copy_cohort(small_cohort, tmp_path, "ab")
    (tmp_path / "scan1/t2w.nii.gz").unlink()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    command = [Path(sys.executable).with_name("pcaunet_predict"), "-i", cohort, "-m", tiny_model, "--masks-only"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    ran = subprocess.run(
        [*launcher, *command, "-o", tmp_path / "ranks"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert ran.returncode == 1
    assert ran.stdout.count("1 of 2 cases are done") == 1, ran.stderr
    predict_cohort(cohort, tmp_path / "single", tiny_model, masks_only=True)
    assert contents(tmp_path / "ranks").keys() == contents(tmp_path / "single").keys()
    ranks, single = (rows_of(tmp_path / name / "cases.csv") for name in ("ranks", "single"))
    assert ranks["b"] == single["b"]
    assert float(ranks["a"]["gland_ml"]) == pytest.approx(float(single["a"]["gland_ml"]), rel=0.01)


def test_killed_commands_continue_to_the_results_of_unbroken_ones():
    script = Path(__file__).parents[1] / "benchmarks/interruptions.py"
    options = ["--moments=1", "--epochs=1", "--folds=all", "--cases=3", "--checkpoint-seconds=30"]
    ran = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, timeout=900)
    assert (ran.returncode, ran.stdout.count("1 of 1")) == (0, 3), ran.stdout + ran.stderr

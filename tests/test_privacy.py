import gzip
import json
import re
import warnings

import dicom_builders as dicom
import numpy as np
import pydicom
import pytest
from plan_builders import TINY
from prediction_builders import rows_of, start_python

from pcaunet import find_cases, predict_cohort
from pcaunet.cohort.dicom.pixels import read_stack
from pcaunet.errors import CaseError
from pcaunet.simulation.cohort import simulate_case

IDENTITY = {
    "PatientName": "Quillfeather^Ermintrude",
    "PatientID": "MRN-88213",
    "PatientBirthDate": "19410317",
    "PatientAddress": "4 Larkspur Row",
    "AccessionNumber": "ACC-55120",
    "ReferringPhysicianName": "Thistlewood^Barnaby",
    "InstitutionName": "St Odo's Infirmary",
    "StudyDate": "20190823",
    "StudyID": "STUDY-3317",
}
USUAL = {"PatientSex": "M", "StudyTime": "101500"}

AUDITED = """
import json, socket, sys
seen = []
REACHING = ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")
sys.addaudithook(lambda event, _: event.removeprefix("socket.") in REACHING and seen.append(event))
from pcaunet.cli import evaluate, plan, predict, train
commands = json.loads(sys.argv[1])
codes = [globals()[name].app(arguments, standalone_mode=False) for name, *arguments in commands]
by_commands = list(seen)
with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
    client.connect(server.getsockname())
print(json.dumps([codes, by_commands, seen[len(by_commands):]]))
"""


def save_study(folder, study):
    scan, _ = simulate_case(5, small=True)
    t2w, adc, hbv = (image.with_array(np.clip(image.array, 0, 60_000)) for image in scan.images.values())
    tags = IDENTITY | USUAL | {"study": study}
    return dicom.save(
        folder,
        dicom.slices(2, "t2_tse_tra", t2w.array, t2w.grid, **tags),
        dicom.adc_map(3, "adc", adc.array, adc.grid, **tags),
        dicom.slices(4, "b1400", hbv.array, hbv.grid, DiffusionBValue=1400, **dicom.ECHO_PLANAR, **tags),
    )


def test_no_patient_tag_reaches_any_output_but_the_dicom_objects(tiny_model, tmp_path, caplog):
    cohort, out = tmp_path / "cohort", tmp_path / "out"
    save_study(cohort / "Quillfeather_1", "whole")
    cut = save_study(cohort / "Quillfeather_2", "cut")[3]
    cut.with_name("QUILLFEATHER.MR.0004.IMA").write_bytes(cut.read_bytes()[:-500])
    cut.unlink()
    (cohort / "Quillfeather_3").mkdir()
    (cohort / "Quillfeather_3/QUILLFEATHER.MR.0001.IMA").touch()
    rows = "whole,Quillfeather_1\ncut,Quillfeather_2\nempty,Quillfeather_3\ngone,Quillfeather_4\n"
    (cohort / "cohort.csv").write_text(f"case_id,dicom\n{rows}")
    with warnings.catch_warnings(record=True, action="always") as warned:
        result = predict_cohort(cohort / "cohort.csv", out, tiny_model, dicom=["seg", "rtstruct"], gradcam=True)
    assert list(result.failures) == ["cut", "empty", "gone"]

    source = pydicom.dcmread(next(cohort.glob("*_1/SE2/*")))
    secrets = [part.lower() for value in (*IDENTITY.values(), source.StudyInstanceUID) for part in value.split("^")]
    texts = {"warnings": " ".join(str(warning.message) for warning in warned).encode()}
    texts["log"] = re.sub(r"\S*/cohort/\S*", "the user's own path", caplog.text).encode()
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        texts[path.name] = texts.get(path.name, b"") + (gzip.decompress if path.suffix == ".gz" else bytes)(
            path.read_bytes()
        )
    assert {"report.html", "index.html", "case.json", "gland.nii.gz"} < texts.keys()
    leaking = {name for name, text in texts.items() if any(secret.encode() in text.lower() for secret in secrets)}
    assert leaking == {"seg.dcm", "rtstruct.dcm"}


def test_a_dicom_file_that_vanishes_is_not_named_in_the_stored_message(tmp_path):
    paths = dicom.save(tmp_path / "Quillfeather", dicom.slices(1, "anatomy"))
    case = dicom.only_case(tmp_path)
    paths[0].unlink()
    with pytest.raises(CaseError, match="No such file") as raised:
        read_stack(case.dicom.t2w)
    assert "Quillfeather" not in case.stored_message(raised.value)


def test_exported_objects_inside_a_dicom_tree_do_not_become_its_labels(tiny_model, tmp_path):
    save_study(tmp_path / "one", "one")
    before = find_cases(tmp_path)
    assert not predict_cohort(tmp_path, tmp_path / "out", tiny_model, dicom="seg", masks_only=True).failures
    assert (tmp_path / "out" / before[0].case_id / "seg.dcm").exists()
    assert find_cases(tmp_path) == before


def test_a_case_that_is_not_dicom_gets_its_masks_and_a_warning(small_cohort, tiny_model, tmp_path):
    save_study(tmp_path / "study", "one")
    files = ",".join(str(small_cohort[1].parent / f"sim_test_000/{name}.nii.gz") for name in ("t2w", "adc", "hbv"))
    (tmp_path / "cohort.csv").write_text(f"case_id,dicom,t2w,adc,hbv\na,study,,,\nb,,{files}\n")
    assert not predict_cohort(
        tmp_path / "cohort.csv", tmp_path / "out", tiny_model, dicom="seg", masks_only=True
    ).failures
    assert [path.parent.name for path in tmp_path.glob("out/*/seg.dcm")] == ["a"]
    assert "no DICOM object was written" in rows_of(tmp_path / "out/cases.csv")["b"]["warnings"]


def test_a_model_names_no_training_case_and_holds_no_pickle(small_cohort, tiny_model):
    files = [path for path in tiny_model.rglob("*") if path.is_file()]
    words = (b"sim_train", bytes(small_cohort[0].parent))
    assert not [path for path in files for word in words if word in path.read_bytes()]
    assert {".json", ".safetensors"} <= {path.suffix for path in files} <= {".json", ".safetensors", ".png", ".md"}


def test_no_command_opens_a_network_connection(small_cohort, tmp_path):
    train, test = small_cohort
    run, out = tmp_path / "run", tmp_path / "out"
    save_study(tmp_path / "study", "one")
    commands = [
        ["plan", "-i", train, "-o", run, "--folds=3", *(f"--set={key}={json.dumps(one)}" for key, one in TINY.items())],
        ["train", "-i", run, "--fold=0", "--epochs=1"],
        ["predict", "-i", test, "-o", out, "-m", run, "--gradcam"],
        ["predict", "-i", tmp_path / "study", "-o", tmp_path / "exported", "-m", run, "--dicom", "seg", "rtstruct"],
        ["evaluate", "-i", out, "-r", test, "--bootstraps=10"],
    ]
    said, complained = start_python(AUDITED, json.dumps(commands, default=str)).communicate(timeout=600)
    assert "Traceback" not in complained, complained
    assert json.loads(said.splitlines()[-1]) == [[0] * len(commands), [], ["socket.connect"]], complained

"""Runs the manual's commands and Python examples, page by page, on small simulated scans."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import dicom_builders as dicom
import numpy as np
import pytest
import SimpleITK as sitk
from plan_builders import TINY
from typer.testing import CliRunner

from pcaunet import find_cases, predict_cohort
from pcaunet.planning.presets import PRESETS
from pcaunet.simulation.cohort import simulate_case
from pcaunet.training.schedule import Budget

pytestmark = pytest.mark.usefixtures("no_training_pictures")
ROOT = Path(__file__).parent.parent
TORCHRUN = "torchrun --standalone --nproc-per-node 4 --no-python "


def examples(page):
    """Each Python block whole, and each of the product's commands in any other block."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield language, block
        else:
            yield from (("command", line) for line in block.replace(TORCHRUN, "").splitlines() if "pcaunet_" in line)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(examples(page))]


def lay_out_as_picai(manifests, folder):
    trees = {
        "lesion": "csPCa_lesion_delineations/human_expert/resampled",
        "gland": "anatomical_delineations/whole_gland/AI/Bosma22b",
        "zones": "anatomical_delineations/zonal_pz_tz/AI/HeviAI23",
    }
    cases = [(manifest.stem, case) for manifest in manifests for case in find_cases(manifest)]
    rows = ["patient_id,study_id,psa,case_csPCa"]
    for number, (part, case) in enumerate(cases):
        patient, study = 10000 + number, 1000000 + number
        places = {name: f"{part}/{patient}/{patient}_{study}_{name}.mha" for name in case.images}
        places |= {name: f"picai_labels/{trees[name]}/{patient}_{study}.nii.gz" for name in case.labels}
        for name, source in (case.images | case.labels).items():
            (folder / places[name]).parent.mkdir(parents=True, exist_ok=True)
            sitk.WriteImage(sitk.ReadImage(source.path), folder / places[name])
        rows.append(f"{patient},{study},{case.psa},{'YES' if case.cspca else 'NO'}")
    (folder / "picai_labels/clinical_information").mkdir()
    (folder / "picai_labels/clinical_information/marksheet.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def inputs(small_cohort, tiny_model, tmp_path_factory):
    """What the pages take for granted."""
    folder = shutil.copytree(small_cohort[0].parent, tmp_path_factory.mktemp("manual") / "inputs")
    t2w, adc, hbv = (
        image.with_array(np.clip(image.array, 0, 60_000)) for image in simulate_case(5, small=True)[0].images.values()
    )
    dicom.save(
        folder / "export" / "p01",
        dicom.slices(2, "t2_tse_tra", t2w.array, t2w.grid),
        dicom.adc_map(3, "adc", adc.array, adc.grid),
        dicom.slices(4, "b1400", hbv.array, hbv.grid, DiffusionBValue=1400, **dicom.ECHO_PLANAR),
    )
    lay_out_as_picai(small_cohort, folder / "picai")
    for name in ("out", "other_out"):
        predict_cohort(folder / "test.csv", folder / name, tiny_model, masks_only=True)
    (folder / "their_maps").mkdir()
    for path in folder.glob("out/*/detection_map.nii.gz"):
        shutil.copyfile(path, folder / "their_maps" / f"{path.parent.name}.nii.gz")
    return folder


@pytest.fixture
def brief_training(monkeypatch):
    for name in ("default", "saha2020"):
        crop = {"crop.size": TINY["patch_size"]} if "crop.size" in PRESETS[name] else {}
        monkeypatch.setitem(PRESETS, name, PRESETS[name] | TINY | crop)
    monkeypatch.setattr("pcaunet.training.fold.Budget", lambda **_: Budget(steps=4))
    monkeypatch.setattr("pcaunet.workflows.tune.parse_duration", lambda _: 0.1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_examples_run(page, inputs, tiny_run, tmp_path, monkeypatch, brief_training):
    folder = shutil.copytree(inputs, tmp_path / "work")
    if not re.search(r"pcaunet_plan .*-o run\b", page.read_text()):
        shutil.copytree(tiny_run, folder / "run")
    monkeypatch.chdir(folder)
    for kind, text in examples(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), {"__name__": __name__})
            continue
        program, *arguments = shlex.split(text.replace("$SLURM_ARRAY_TASK_ID", "1"), comments=True)
        app = import_module(f"pcaunet.cli.{program.removeprefix('pcaunet_')}").app
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{text}\n{result.output}"

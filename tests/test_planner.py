import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plan_builders import case_fingerprint, planned

from pcaunet.errors import PcaunetError
from pcaunet.model import Model
from pcaunet.networks.unet import main_network
from pcaunet.plan import Plan
from pcaunet.planning.decisions import Decisions, parse_settings
from pcaunet.planning.fingerprint import make_fingerprint
from pcaunet.planning.splits import make_splits


def weight_count(plan):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in main_network(plan).parameters())


def test_the_default_plan_is_the_one_asked_for_and_gives_its_reasons():
    plan = planned()
    assert (plan.spacing_mm, plan.patch_size, plan.sampling) == ((0.78, 0.78, 3.0), (64, 64, 16), "class_balanced")
    assert plan.input_names == ("t2w", "adc", "hbv", "guide", "prior")
    assert (plan.classes, plan.prior.mu, plan.normalisation["adc"]) == (
        ("gland", "pz", "tz", "lesion"),
        0.01,
        "population",
    )
    assert {"spacing_mm", "classes", "network.widths", "training.epochs", "crop.margin_mm"} <= set(plan.reasons)
    assert set(plan.reasons) <= set(Plan.key_types())


def test_the_native_preset_derives_spacing_and_a_patch_that_holds_the_gland():
    plan = planned(preset="native", settings={"budget": "gpu"})
    assert plan.spacing_mm == (0.5, 0.5, 3.0)
    assert np.all(np.multiply(plan.patch_size, plan.spacing_mm) >= (55 + 24, 45 + 24, 45 + 24))
    assert np.prod(planned(preset="native").patch_size) < np.prod(plan.patch_size)


def test_a_gpu_plan_for_1500_cases_is_as_large_as_nnunets():
    # nnU-Net's full-resolution network for a 16×320×320 patch: seven levels, 32 to 320 wide, two convolutions each.
    widths, taps = [3, 32, 64, 128, 256, 320, 320, 320], [9, 9, 27, 27, 27, 27, 27]
    encoder = sum((widths[level] + width) * width * taps[level] for level, width in enumerate(widths[1:]))
    decoder = sum(
        3 * width**2 * taps[level] + 8 * width * widths[level + 2] for level, width in enumerate(widths[1:-1])
    )
    plan = planned(1500, settings={"budget": "gpu"})
    assert weight_count(plan) >= encoder + decoder > 40e6
    assert plan.training.epochs * plan.training.steps_per_epoch >= 1000 * 250
    assert plan.training.batch_size * np.prod(plan.patch_size) >= 2 * 16 * 320 * 320


def test_size_and_schedule_grow_with_the_cohort_and_the_budget():
    plans = [
        planned(40),
        planned(1000),
        planned(40, settings={"budget": "gpu"}),
        planned(1000, settings={"budget": "gpu"}),
    ]
    assert np.all(np.diff([weight_count(plan) for plan in plans]) > 0)
    assert plans[0].training.epochs < plans[1].training.epochs
    assert plans[2].training.epochs < plans[3].training.epochs


def test_the_gunashekar_preset_is_the_papers_network_and_training():
    plan = planned(preset="gunashekar2022")
    network, training = main_network(plan), plan.training
    assert (plan.input_names, plan.diffusion.high_b) == (("t2w", "adc", "hbv"), 1400)
    assert (plan.spacing_mm, plan.patch_size, plan.sampling) == ((0.78, 0.78, 3), (64, 64, 16), "class_balanced")
    assert [module.kernel_size for module in network.modules() if type(module) is torch.nn.MaxPool3d] == [(2, 2, 2)] * 3
    assert [(node.up.kernel_size, node.up.stride) for node in network.decoder] == [((2, 2, 2), (2, 2, 2))] * 3
    assert {module.kernel_size for module in network.modules() if type(module) is torch.nn.Conv3d} == {(3, 3, 3)}
    assert (network.head.out_channels, network.outputs.softmax, plan.network.norm) == (3, True, "batch")
    assert (training.epochs, training.optimiser.learning_rate, training.augmentation.rotation_probability) == (
        150,
        1e-3,
        0.7,
    )


@pytest.mark.parametrize("architecture", ["unet", "seresnet", "unetpp", "attention"])
def test_the_saha_preset_is_the_papers_training_for_each_network(architecture):
    plan = planned(preset="saha2020", settings={"network.architecture": architecture, "prior.mu": 0.33})
    loss, optimiser, augmentation = plan.training.loss, plan.training.optimiser, plan.training.augmentation
    assert (plan.spacing_mm, plan.patch_size, plan.crop.size) == ((0.5, 0.5, 3.6), (144, 144, 18), (144, 144, 18))
    assert (set(plan.normalisation.values()), plan.training.batch_size, plan.inference.flip) == ({"zscore"}, 4, True)
    assert (loss.kind, loss.focal_alpha, loss.focal_gamma, loss.lesion_dice_weight) == ("focal", 0.75, 2, 0)
    assert (optimiser.name, optimiser.schedule, optimiser.lowest_rate, optimiser.learning_rate) == (
        "adam",
        "cyclic",
        1e-6,
        2.5e-4,
    )
    assert (augmentation.flip, augmentation.rotation_degrees, augmentation.shift, augmentation.scale) == (
        True,
        7.5,
        0.05,
        0.05,
    )
    with torch.device("meta"):
        assert main_network(plan)(torch.zeros(2, 4, 18, 144, 144)).shape == (2, 1, 18, 144, 144)


def test_the_plan_follows_the_labels_that_the_cohort_has():
    no_zones = planned(labelled=("gland", "lesion"))
    assert no_zones.prior.mu == 0
    assert "prevalence" in no_zones.reasons["prior.mu"]
    assert planned(labelled=("gland",)).prior is None
    whole_scans = planned(labelled=("lesion",), settings={"locator": None})
    assert (whole_scans.bundled_anatomy, whole_scans.input_names) == (False, ("t2w", "adc", "hbv"))
    with pytest.raises(PcaunetError, match="no case has a lesion mask"):
        planned(preset="saha2020", labelled=("gland",))


@pytest.mark.parametrize("budget", ["cpu", "gpu"])
def test_the_plan_says_when_the_bundled_model_stands_in_for_missing_anatomy(budget):
    plan = planned(labelled=("lesion",), settings={"budget": budget})
    assert (plan.locator.source, plan.bundled_anatomy, plan.prior.mu) == ("bundled", True, 0.01)
    assert plan.locator.network == Model.load("bundled").plan.locator.network
    assert (plan.classes, plan.input_names[-2:]) == (("lesion",), ("guide", "prior"))
    assert all("bundled" in plan.reasons[key] for key in ("locator.source", "bundled_anatomy"))

    zones_wanted = planned(labelled=("gland", "lesion"), settings={"prior.mu": 0.33})
    assert (zones_wanted.locator.source, zones_wanted.bundled_anatomy) == ("cohort", True)
    assert (planned().locator.source, planned().bundled_anatomy) == ("cohort", False)
    with pytest.raises(PcaunetError, match="no case has a gland mask"):
        planned(labelled=("lesion",), settings={"locator.source": "cohort"})


def test_the_margin_follows_how_far_lesions_reach():
    assert planned(lesion_reach_mm=17.5).crop.margin_mm == 22


@given(
    st.tuples(*[st.integers(3, 40)] * 2, st.integers(1, 16)),
    st.sampled_from([0.3, 0.78, 1.5]),
    st.sampled_from([1, 3, 4]),
)
def test_any_reasonable_patch_and_spacing_get_a_network_that_fits(size, in_plane_mm, slice_mm):
    patch = (8 * size[0], 8 * size[1], 2 * size[2])
    plan = planned(3, settings={"patch_size": patch, "spacing_mm": (in_plane_mm, in_plane_mm, slice_mm)})
    assert not np.mod(patch, plan.network.total_stride).any()
    assert len(plan.network.widths) >= 2


def test_settings_are_read_as_people_type_them():
    typed = ["patch_size=96,96,16", "spacing_mm=[0.5, 0.5, 3]", "channels=T2W", "prior=none", "guide = False"]
    plan = planned(settings=parse_settings(typed))
    assert (plan.patch_size, plan.spacing_mm, plan.input_names) == ((96, 96, 16), (0.5, 0.5, 3), ("t2w",))
    assert plan.reasons["patch_size"] == "Set by the user."


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pach_size=1,2,3", "unknown key 'pach_size'.*'patch_size'"),
        ("batch_size=4", "did you mean 'training.batch_size'"),
        ("prior.mu=0.5", "less than or equal to 0.33"),
        ("patch_size=big", "patch_size"),
        ("budget", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named_before_any_scan_is_read(setting, message):
    with pytest.raises(PcaunetError, match=message):
        Decisions("default", parse_settings([setting]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"spacing": [1, 1, 3]}, "unknown key 'spacing'"),
        ({"patch_size": [63, 64, 16]}, "multiple of the network's total stride"),
        ({"format_version": 2}, "Upgrade pcaunet"),
    ],
)
def test_a_plan_survives_its_file_and_a_wrong_edit_is_named(tmp_path, edit, message):
    path = tmp_path / "plan.json"
    planned().save(path)
    assert Plan.load(path) == planned()
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(PcaunetError, match=message):
        Plan.load(path)


def test_folds_keep_patients_and_copied_scans_together_and_share_out_the_positives():
    cases = [case_fingerprint(number, patient=f"p{number // 2}", positive=number < 20) for number in range(100)]
    cases.append(case_fingerprint(100, scan_hash="hash99"))
    folds = make_splits(cases, 5, seed=0).folds
    fold_of = {case_id: number for number, fold in enumerate(folds) for case_id in fold.validation}
    assert sum(len(fold.validation) for fold in folds) == len(fold_of) == 101
    assert all(set(fold.train) == set(fold_of) - set(fold.validation) for fold in folds)
    assert all(fold_of[f"case{number:04d}"] == fold_of[f"case{number + 1:04d}"] for number in (*range(0, 100, 2), 99))
    assert np.bincount([fold_of[case.case_id] for case in cases if case.positive]).tolist() == [4] * 5
    assert make_splits(cases[::-1], 5, seed=0).folds == folds != make_splits(cases, 5, seed=1).folds


def test_fewer_patients_than_folds_is_refused_with_the_remedy():
    with pytest.raises(PcaunetError, match="--folds 3"):
        make_splits([case_fingerprint(number, patient=f"p{number % 3}") for number in range(9)], 5, seed=0)


def test_the_fingerprint_names_outliers_and_measures_imbalance():
    cases = [case_fingerprint(number, positive=number < 2) for number in range(20)]
    cases[7] = cases[7].model_copy(update={"volumes_ml": cases[7].volumes_ml | {"gland": 315.0}})
    fingerprint = make_fingerprint(cases, {})
    assert list(fingerprint.outliers) == ["case0007"]
    scans_ml = 20 * 192 * 192 * 63 / 1000
    assert fingerprint.summary.background_per_voxel["lesion"] == pytest.approx((scans_ml - 3) / 3)

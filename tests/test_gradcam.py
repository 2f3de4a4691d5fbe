from dataclasses import replace

import numpy as np
import pytest
import torch
from gradcam_builders import box_mask, member_run, prediction_with, small_plan
from torch.nn import functional

from pcaunet import CaseError, GradCAM, PcaunetError, Volume
from pcaunet.cli.gradcam_options import gradcam_hooks
from pcaunet.cohort.images import write_image
from pcaunet.inference import attribution
from pcaunet.inference.attribution import Probe, layer_names

LESION, OTHER = np.s_[1:3, 3:9, 4:10], np.s_[0:2, 11:15, 11:15]
METHODS = ("gradcam", "hirescam")
HALVED = ((2, 2, 1), (2, 2, 1), (2, 2, 2))


def explain(runs, *boxes, **settings):
    """The map before it was normalised, and the notes."""
    prediction = prediction_with(runs[0], *(box_mask(runs[0].grid, *box) for box in boxes or [LESION]))
    result = GradCAM(**settings)(prediction, runs)
    ((name, heat),) = result.maps.items()
    return heat.array * result.notes[name]["raw_peak"], result.notes[name]


def assert_same_map(found, expected):
    assert expected.max() > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * expected.max())


@pytest.mark.parametrize("method", METHODS)
def test_map_equals_the_closed_form_of_a_pointwise_network(method):
    """A = relu(W₂ relu(W₁x)), the deep path is cut, and y = h · relu(D A), so ∂y/∂A = Dᵀ(h ∘ [D A > 0])."""
    plan = small_plan(widths=(3, 2), kernels=((1, 1, 1),) * 2, strides=((1, 1, 1), (2, 2, 1)), decoder_convolutions=1)
    run = member_run(plan, seed=1)
    run.engine.network.decoder[0].up.weight.zero_()
    stored = {name: array.astype(float).squeeze() for name, array in run.engine.network.weights().items()}
    first, second, decoder = (
        stored[f"{name}.0.weight"] / np.sqrt(1 + 1e-5) for name in ("encoder.0.0", "encoder.0.1", "decoder.0.block.0")
    )
    decoder, inside = decoder[:, :3], box_mask(run.grid, *LESION).array.ravel()
    features = np.maximum(second @ np.maximum(first @ run.inputs.reshape(2, -1), 0), 0)
    gradient = decoder.T @ (stored["head.weight"][1][:, None] * (decoder @ features > 0)) * inside / inside.sum()
    weights = gradient.mean(1, keepdims=True) if method == "gradcam" else gradient
    expected = np.maximum((weights * features).sum(0), 0).reshape(run.grid.shape_zyx)
    assert_same_map(explain([run], layer="encoder.0", method=method)[0], expected)


@pytest.mark.parametrize(
    "network",
    [
        {},
        {"strides": HALVED},
        {"architecture": "seresnet"},
        {"architecture": "unetpp"},
        {"architecture": "attention"},
        {"output": "softmax", "downsampling": "max_pool"},
    ],
    ids=str,
)
def test_every_layer_equals_captum_on_one_tile(network):
    from captum.attr import LayerGradCam

    run = member_run(small_plan(**network))
    module, inside = run.engine.network, torch.tensor(box_mask(run.grid, *LESION).array > 0)
    images, compared = torch.tensor(run.inputs)[None].requires_grad_(), 0
    for layer in layer_names(run.plan.network):
        peer = LayerGradCam(lambda images: module(images)[:, -1, inside].mean(1), module.get_submodule(layer))
        signed = functional.interpolate(peer.attribute(images).detach(), run.grid.shape_zyx, mode="trilinear")[0, 0]
        found, _ = explain([run], layer=layer, method="gradcam")
        np.testing.assert_allclose(found, signed.relu(), rtol=0, atol=1e-5 * float(signed.abs().max()))
        compared += bool(found.any())
    assert compared >= 2


def test_the_papers_preset_gives_the_rectified_logit_less_its_bias():
    run = member_run(small_plan(preset="gunashekar2022", output="softmax"))
    found, notes = explain([run])
    logit = run.engine.network(torch.tensor(run.inputs)[None])[0, 2] - run.engine.network.head.bias[2]
    assert (notes["layer"], notes["method"]) == ("decoder.0", "gradcam")
    assert_same_map(found, logit.relu().numpy() / logit.numel())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("architecture", ["unet", "unetpp", "attention"])
def test_tiles_agree_with_one_pass(architecture, method, monkeypatch):
    """The set spans several tiles, whose even spacing would not fall on the stride."""
    monkeypatch.setattr(attribution, "_KEPT_BYTES", 1)
    box, shape_zyx = np.s_[:, 20:110, 30:140], (2, 131, 150)
    whole, tiled = (
        member_run(small_plan(architecture=architecture, patch_size=(16, 16, 2), largest_pass=voxels), shape_zyx, 2)
        for voxels in (2**22, 2 * 80 * 80)
    )
    assert len(Probe.of(tiled, "lesion").tiling().windows) >= 9
    expected, found = (explain([run], box, layer="encoder.1", method=method)[0] for run in (whole, tiled))
    assert np.corrcoef(expected.ravel(), found.ravel())[0, 1] >= 0.99
    assert np.abs(found - expected).max() < 0.03 * expected.max()


@pytest.mark.parametrize("network", [{"architecture": "seresnet"}, {"norm": "instance"}], ids=str)
def test_networks_that_pool_globally_run_at_their_patch_size(network):
    run, shapes = member_run(small_plan(**network), (5, 27, 30)), set()
    run.engine.network.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape[2:]))
    found, _ = explain([run])
    assert shapes == {(4, 16, 16)}
    assert found.any()


def test_averaged_gradients_vanish_before_instance_norm_and_hirescam_does_not():
    plan = small_plan(norm="instance", kernels=((1, 1, 1),) * 3)
    averaged, element_wise = (explain([member_run(plan)], layer="encoder.2", method=method)[0] for method in METHODS)
    assert averaged.max() < 0.1 * element_wise.max()


def test_members_are_averaged_before_the_one_normalisation():
    runs = [member_run(small_plan(), seed=seed) for seed in (0, 1)]
    without_lesions = member_run(small_plan(classes=("gland",)))
    found, notes = explain([*runs, without_lesions])
    assert_same_map(found, np.mean([explain([run])[0] for run in runs], 0))
    assert notes["members"] == 2


def test_each_lesion_has_the_input_shares_of_its_own_gradient():
    run = member_run(small_plan())
    found, notes = explain([run], LESION, OTHER)
    for name, box in (("lesion 1", LESION), ("lesion 2", OTHER)):
        images = torch.tensor(run.inputs)[None].requires_grad_()
        run.engine.network(images)[0, 1][box].mean().backward()
        sums = (images.grad * images.detach()).abs().sum((0, 2, 3, 4)).numpy()
        t2w, adc = sums / sums.sum()
        assert notes["input_shares"][name] == pytest.approx({"t2w": t2w, "adc": adc}, abs=1e-4)
    assert_same_map(found, explain([run], LESION, OTHER, input_shares=False)[0])


def test_a_lesion_its_mask_and_the_masks_file_give_one_map(tmp_path):
    run = member_run(small_plan())
    mask = box_mask(run.grid, *OTHER)
    write_image(mask.turned_towards(-np.eye(3)), tmp_path / "[masks]" / "one.nii.gz")
    expected, _ = explain([run], OTHER)
    for voxels in (2, mask, tmp_path / "[masks]" / "{case}.nii.gz"):
        assert_same_map(explain([run], LESION, OTHER, voxels=voxels)[0], expected)
    (tmp_path / "[masks]" / "one.nii.gz").rename(tmp_path / "[masks]" / "two.nii.gz")
    with pytest.raises(CaseError, match=r"one\.nii\.gz"):
        explain([run], voxels=tmp_path / "[masks]" / "{case}.nii.gz")


def test_an_empty_voxel_set_gives_an_empty_map_and_says_so():
    run = member_run(small_plan())
    mask = box_mask(run.grid, *LESION)
    far = Volume(mask.array, replace(run.grid, origin_mm=(500, 0, 0)))
    causes = {"no lesion was predicted": "predicted", "no lesion 3": 3, "lie outside": far}
    for cause, voxels in (causes | {"mask is empty": mask.with_array(0 * mask.array)}).items():
        result = GradCAM(voxels=voxels)(prediction_with(run), [run])
        assert not result.maps["gradcam_lesion"].array.any()
        assert result.notes["gradcam_lesion"]["empty"]
        assert cause in (result.remarks if cause == "no lesion was predicted" else result.warnings)[0]


def test_a_mask_that_leaves_the_crop_is_reported():
    run = member_run(small_plan())
    half_out = box_mask(replace(run.grid, origin_mm=(8, 0, 0)))
    assert "50%" in GradCAM(voxels=half_out)(prediction_with(run), [run]).warnings[0]


def test_the_repr_follows_a_masks_content(tmp_path):
    grid, path = member_run(small_plan()).grid, tmp_path / "mask.nii.gz"
    by_array, by_file = [], []
    for box in (LESION, LESION, OTHER):
        write_image(box_mask(grid, *box), path)
        by_array.append(repr(GradCAM(voxels=box_mask(grid, *box))))
        by_file.append(repr(GradCAM(voxels=path)))
    assert by_array[0] == by_array[1] != by_array[2]
    assert by_file[0] == by_file[1] != by_file[2]


def test_a_model_without_lesions_explains_its_gland():
    assert explain([member_run(small_plan(classes=("gland",)))])[1]["class"] == "gland"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_name": "gland"}, "main network does not predict it. Choose from lesion"),
        ({"class_name": "tumour"}, "no class 'tumour'"),
        ({"layer": "decoder.7"}, "no layer 'decoder.7'. Choose from last, decoder.0"),
        ({"method": "lime"}, "no method 'lime'"),
        ({"voxels": 0}, "counted from 1"),
        ({"voxels": "predictd"}, "no mask file matches"),
        ({"voxels": np.ones((4, 16, 16))}, "Give a Volume"),
        ({"name": "../gland"}, "cannot name"),
    ],
)
def test_a_bad_choice_is_named(settings, message):
    with pytest.raises(PcaunetError, match=message):
        explain([member_run(small_plan(classes=("lesion",)))], **settings)


def test_options_become_hooks():
    assert gradcam_hooks(False) == []
    assert gradcam_hooks(True) == [GradCAM()]
    assert gradcam_hooks(False, ["Lesion"], "last", "2", "Grad-CAM") == [GradCAM("lesion", "last", 2, "gradcam")]

import numpy as np
import pytest
import torch
from torch.nn import functional

from pcaunet.inference.engine import Engine
from pcaunet.inference.tiling import Tiling
from pcaunet.networks.blocks import enlarge
from pcaunet.networks.device import arithmetic_type, choose_device
from pcaunet.networks.outputs import Outputs
from pcaunet.networks.unet import UNet
from pcaunet.plan import InferencePlan, LossPlan, NetworkPlan, OptimiserPlan, StagePlan
from pcaunet.training.losses import loss_and_dice
from pcaunet.training.optimiser import make_optimisers

ARCHITECTURES = ["unet", "seresnet", "unetpp", "attention"]
CPU = torch.device("cpu")


def small_stage(**changes):
    levels = {"widths": (6, 8, 8), "kernels": ((3, 3, 1), (3, 3, 3), (3, 3, 3))}
    network = NetworkPlan(**levels | {"strides": ((1, 1, 1), (2, 2, 1), (2, 2, 2))} | changes)
    return StagePlan(spacing_mm=(1, 1, 3), patch_size=(16, 16, 4), network=network)


def seeded_network(stage, inputs=1, classes=("gland",)):
    torch.manual_seed(0)
    return UNet(stage.network, inputs, classes).on(CPU)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_network_overfits_one_case_and_uses_every_weight(architecture):
    network = seeded_network(small_stage(architecture=architecture))
    target = torch.zeros(1, 1, 4, 16, 16)
    target[..., 1:3, 3:9, 6:14] = 1
    image = target + torch.randn_like(target)
    optimisers = make_optimisers(OptimiserPlan(), network)
    for step in range(80):
        network.zero_grad()
        loss_and_dice(LossPlan(), network.outputs, network(image), target, torch.ones_like(target))[0].backward()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 0.03 * (1 - step / 80)
            optimiser.step()
    assert all(parameter.grad is not None for parameter in network.parameters())
    found = network.eval()(image) > 0
    assert 2 * (found * target).sum() / (found.sum() + target.sum()) > 0.97


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_network_traces_as_one_graph_for_torch_compile(architecture):
    network, images = seeded_network(small_stage(architecture=architecture)), torch.randn(2, 1, 4, 16, 16)
    torch.testing.assert_close(torch.compile(network, backend="eager", fullgraph=True)(images), network(images))


def test_unetpp_has_a_node_at_every_place_of_its_triangle():
    network = seeded_network(
        small_stage(
            architecture="unetpp", widths=(4,) * 4, kernels=((3, 3, 1),) * 4, strides=((1, 1, 1), *[(2, 2, 1)] * 3)
        )
    )
    assert sorted(network.nested) == ["0_1", "0_2", "1_1"]
    assert network.decoder[0].block[0][0].in_channels == 4 * 4
    assert network(torch.zeros(2, 1, 2, 16, 16)).shape == (2, 1, 2, 16, 16)


def test_enlarging_plane_by_plane_is_trilinear():
    features = torch.randn(2, 3, 4, 5, 6)
    expected = functional.interpolate(features, (4, 10, 12), mode="trilinear")
    torch.testing.assert_close(enlarge(features, (4, 10, 12)), expected)


def test_softmax_gland_includes_the_lesion_and_zones_add_up_to_the_gland():
    logits = torch.randn(2, 4, 3, 3, 3)
    three = logits[:, :3].softmax(1)
    got = Outputs(("gland", "lesion"), softmax=True).probabilities(logits[:, :3])
    torch.testing.assert_close(got, torch.stack([three[:, 1] + three[:, 2], three[:, 2]], 1))
    zoned = Outputs(("gland", "pz", "tz", "lesion")).probabilities(logits)
    torch.testing.assert_close(zoned[:, 1:3], logits[:, 1:3].softmax(1) * logits[:, :1].sigmoid())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("auto", 0.02)])
def test_the_engine_equals_the_module_averaged_with_its_mirror_image(architecture, precision, tolerance):
    stage = small_stage(architecture=architecture)
    network = seeded_network(stage, inputs=2)
    network(3 * torch.randn(2, 2, 4, 16, 16) + 1)  # Gives BatchNorm statistics to fold.
    image = torch.randn(1, 2, 4, 16, 16)
    got = Engine(network, stage, InferencePlan(precision=precision), CPU).probabilities(image[0].numpy())
    expected = (network(image).sigmoid() + network(image.flip(-1)).sigmoid().flip(-1)) / 2
    np.testing.assert_allclose(got, expected[0], atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 9, 11), (4, 16, 16), (9, 37, 50)])
def test_tiles_cover_every_voxel_with_weights_that_add_up_to_one(shape):
    image = torch.randn(2, *shape)
    torch.testing.assert_close(Tiling(shape, (4, 16, 16), 0.5).run(lambda tile: 2 * tile, image, 3000), 2 * image)


def test_one_pass_where_it_fits_and_the_training_patch_for_networks_that_pool_globally():
    shape = (9, 37, 50)
    assert len(Tiling.choose(shape, small_stage(), InferencePlan()).windows) == 1
    limited = Tiling.choose(shape, small_stage(), InferencePlan(largest_pass_voxels=6000))
    assert len(limited.windows) > 1
    assert np.prod(limited.tile_zyx) <= 6000
    for stage in (small_stage(norm="instance"), small_stage(architecture="seresnet")):
        assert Tiling.choose(shape, stage, InferencePlan()).tile_zyx == (4, 16, 16)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("device", "native", "asked", "expected"),
    [
        ("cpu", True, "auto", torch.bfloat16),
        ("cpu", False, "auto", torch.float32),
        ("cpu", True, "float32", torch.float32),
        ("cuda", False, "auto", torch.float16),
        ("cuda", True, "float32", torch.float32),
    ],
)
def test_16_bits_are_used_only_where_the_hardware_has_them(device, native, asked, expected, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": native})
    assert arithmetic_type(torch.device(device), asked) == expected


def test_mps_falls_back_to_the_cpu_and_says_so(monkeypatch):
    said = []
    monkeypatch.setattr("pcaunet.networks.device.log.warning", said.append)
    assert choose_device("mps") == CPU
    assert "uses the CPU" in said[0]

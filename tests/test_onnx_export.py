import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from plan_builders import TINY, case_fingerprint, planned
from prediction_builders import start_python

from pcaunet import Model, PcaunetError, export_onnx
from pcaunet.inference.engine import Engine
from pcaunet.model import Card, Member, MemberRecord
from pcaunet.networks.onnx_export import onnx_graph
from pcaunet.networks.unet import UNet, locator_network, main_network
from pcaunet.plan import InferencePlan, NetworkPlan
from pcaunet.planning.fingerprint import make_fingerprint


def run_graph(graph, inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise ONNX Runtime reports to its makers.
    import onnxruntime

    return onnxruntime.InferenceSession(graph).run(["probabilities"], {"inputs": inputs})[0]


def unsettled(network):
    """With statistics far from their defaults, and outputs that vary from voxel to voxel."""
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if name.endswith(("running_mean", "bias")):
                tensor.normal_(0, 0.3)
            elif name.endswith("running_var"):
                tensor.uniform_(0.1, 0.5)
    return network.eval()


@pytest.mark.parametrize(
    ("first_stride", "classes", "changes"),
    [
        ((2, 2, 1), ("gland",), {"architecture": "unet"}),
        ((1, 1, 1), ("gland", "pz", "tz", "lesion"), {"architecture": "seresnet"}),
        ((2, 2, 2), ("gland", "lesion"), {"architecture": "unetpp", "output": "softmax", "downsampling": "max_pool"}),
        ((2, 2, 1), ("gland", "lesion"), {"architecture": "attention"}),
        ((1, 1, 1), ("lesion",), {"architecture": "attention", "norm": "instance", "output": "softmax"}),
    ],
)
def test_a_graph_matches_torch_at_sizes_other_than_the_traced_one(first_stride, classes, changes):
    torch.manual_seed(0)
    levels = {"kernels": ((3, 3, 1), (3, 3, 3), (3, 3, 3)), "strides": (first_stride, (2, 2, 1), (2, 2, 2))}
    plan = NetworkPlan(widths=(4, 6, 8), **levels, **changes)
    network = unsettled(UNet(plan, 2, classes))
    graph = onnx_graph(network, 2)
    for batch, multiples in ((1, (3, 5, 4)), (3, (1, 1, 3))):
        inputs = torch.randn(batch, 2, *np.multiply(plan.total_stride[::-1], multiples))
        with torch.no_grad():
            expected = network.outputs.probabilities(network(inputs)).numpy()
        assert expected.std((2, 3, 4)).min() > 1e-3
        np.testing.assert_allclose(run_graph(graph, inputs.numpy()), expected, atol=2e-5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two folds with random weights."""
    folder, plan = tmp_path_factory.mktemp("model"), planned(settings=TINY)
    plan.save(folder / "plan.json")
    Card(package_version="0", cohort=make_fingerprint([case_fingerprint(0)], {}).summary).save(folder / "card.json")
    torch.manual_seed(0)
    for fold in "01":
        record = MemberRecord(
            fold=fold, training_key="", steps={}, seconds=0, population={"adc": (1, 2)}, seen_scans=(), simulated=True
        )
        networks = {"main": main_network(plan), "locator": locator_network(plan.locator.network)}
        Member.save(folder / f"fold_{fold}", record, {name: unsettled(one).weights() for name, one in networks.items()})
    return folder


def test_each_described_file_gives_what_that_member_gives_in_prediction(model, tmp_path):
    described, loaded = json.loads(export_onnx(model, tmp_path).read_text()), Model.load(model)
    plan = loaded.plan
    assert described["simulated"]
    assert described["networks"]["main"]["input_channels"] == ["t2w", "adc", "hbv", "guide", "prior"]
    assert described["networks"]["main"]["spacing_zyx_mm"] == [4, 2, 2]
    stages = {"main": (plan, main_network(plan)), "locator": (plan.locator, locator_network(plan.locator.network))}
    for member, entry in zip(loaded.members, described["members"], strict=True):
        for name, (stage, network) in stages.items():
            about = described["networks"][name]
            shape = (len(about["input_channels"]), *np.multiply(about["size_multiple_zyx"], (3, 5, 7)))
            inputs = np.random.default_rng(0).normal(size=shape).astype(np.float32)
            network.load_weights(member.weights(name))
            plain = InferencePlan(flip=False, precision="float32")
            expected = Engine(network, stage, plain, torch.device("cpu")).probabilities(inputs)
            assert len(expected) == len(about["output_channels"])
            np.testing.assert_allclose(run_graph(tmp_path / entry["files"][name], inputs[None])[0], expected, atol=1e-4)


def test_an_export_is_not_mixed_with_the_folds_of_another(model, tmp_path):
    export_onnx(model, tmp_path / "out")
    shutil.copytree(model, tmp_path / "smaller", ignore=shutil.ignore_patterns("fold_1"))
    with pytest.raises(PcaunetError, match=r"fold_1.*another model's export"):
        export_onnx(tmp_path / "smaller", tmp_path / "out")
    assert len(json.loads((tmp_path / "out" / "networks.json").read_text())["members"]) == 2


def test_without_onnx_the_message_says_what_to_install(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(PcaunetError, match="pip install onnx"):
        export_onnx(model, tmp_path)


AUDITED = """
import sys
seen = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and seen.append(event))
sys.modules["onnxruntime"] = None  # Its telemetry would pass unseen by Python.
from pcaunet.cli.export import app
print(app(sys.argv[1:], standalone_mode=False), seen)
"""


def test_the_command_opens_no_connection_and_writes_no_local_path(model, tmp_path):
    printed, errors = start_python(AUDITED, "-m", model, "-o", tmp_path).communicate()
    assert (printed.splitlines()[-1:], errors) == (["0 []"], "")
    contents = [path.read_bytes() for path in tmp_path.rglob("*.*")]
    assert len(contents) == 5
    assert not any(b"unet.py" in content or bytes(model) in content for content in contents)

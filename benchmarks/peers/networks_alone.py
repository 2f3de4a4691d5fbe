"""The parts of side_by_side.py that time a network on volumes that are already preprocessed."""

import sys
from timeit import repeat

import numpy as np
import torch
from peers.bench import HERE, read_json
from torch.utils.flop_counter import FlopCounterMode

import pcaunet
from pcaunet.inference.engine import Engine
from pcaunet.networks.device import arithmetic_type, choose_device
from pcaunet.networks.unet import main_network
from pcaunet.plan import NetworkPlan

GPU_BUDGET_NETWORK = NetworkPlan(
    widths=(32, 64, 128, 256, 320),
    kernels=((3, 3, 1), (3, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)),
    strides=((1, 1, 1), (2, 2, 1), (2, 2, 1), (2, 2, 2), (2, 2, 2)),
)
COMPARED = ("nnunet", "monai", "monai_autocast", "pcaunet_float32")
MATRIX_SIZES = (1024, 2048)


def _crops(bench):
    """What the main network sees of each validation scan."""
    predictor = pcaunet.Predictor(bench.model, device="cpu")
    cases = pcaunet.find_cases(bench.manifest(bench.rows("validation"), ["t2w"]))
    return {case.case_id: predictor.predict_with_runs(case)[1][0].inputs for case in cases}


def _padded(inputs, step_xyz, least_xyz=(1, 1, 1)):
    shape, step = np.array(inputs.shape[1:]), np.array(step_xyz[::-1])
    extra = np.maximum(-(-shape // step) * step, least_xyz[::-1]) - shape
    return np.pad(inputs, [(0, 0), *zip(extra // 2, extra - extra // 2, strict=True)])


def same_network(bench):
    # At a whole number of half tiles, the three tools place their tiles alike.
    tile = pcaunet.Model.load(bench.model).plan.patch_size
    volumes = {name: _padded(crop, np.array(tile) // 2, tile) for name, crop in _crops(bench).items()}
    np.savez(bench.folder / "volumes.npz", **volumes)
    tools = {}
    for tool in ("pcaunet", *COMPARED):
        python = sys.executable if tool.startswith("pcaunet") else bench.peers
        bench.run(python, HERE / "sliding_windows.py", tool, bench.model, bench.folder, PYTHONPATH=HERE.parents[1])
        tools[tool] = read_json(bench.folder / f"{tool}.json")
    ours = np.load(bench.folder / "pcaunet.npz")
    for peer in COMPARED:
        masks = np.load(bench.folder / f"{peer}.npz")
        dice = [2 * np.sum(ours[name] & masks[name]) / max(ours[name].sum() + masks[name].sum(), 1) for name in volumes]
        tools[peer] |= {"ratio": tools[peer]["seconds"] / tools["pcaunet"]["seconds"], "lowest_mask_dice": min(dice)}
    return tools | {"tile_xyz": tile, "shapes": [volume.shape for volume in volumes.values()]}


def arithmetic(bench):
    return _shares(bench, "auto") | {"float32": _shares(bench, "float32")}


def _shares(bench, precision):
    """The networks' rates, against that of a matrix product of the same number type."""
    device, model = choose_device("cpu"), pcaunet.Model.load(bench.model)
    crops = sorted(_crops(bench).values(), key=np.size)
    networks = {}
    # The wide network is untrained, which does not change its time.
    for name, plan in {"cpu": model.plan, "gpu": model.plan.model_copy(update={"network": GPU_BUDGET_NETWORK})}.items():
        inputs, network = _padded(crops[len(crops) // 2], plan.network.total_stride), main_network(plan)
        if name == "cpu":
            network.load_weights(model.members[0].weights("main"))
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            main_network(plan).eval()(torch.empty(1 + plan.inference.flip, *inputs.shape))
        one_pass = plan.inference.model_copy(update={"largest_pass_voxels": inputs.size, "precision": precision})
        engine = Engine(network, plan, one_pass, device)
        seconds = _least_seconds(engine.probabilities, inputs, times=20 if name == "cpu" else 3)
        networks[name] = {
            "shape": inputs.shape,
            "seconds": seconds,
            "gflops": counter.get_total_flops() / seconds / 1e9,
        }
    matrices = {size: torch.randn(size, size, dtype=arithmetic_type(device, precision)) for size in MATRIX_SIZES}
    peak = max(2 * size**3 / _least_seconds(torch.mm, one, one, times=10) / 1e9 for size, one in matrices.items())
    return {"matrix_gflops": peak} | {name: one | {"share": one["gflops"] / peak} for name, one in networks.items()}


def _least_seconds(function, *arguments, times):
    return min(repeat(lambda: function(*arguments), number=1, repeat=times))

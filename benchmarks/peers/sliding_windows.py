"""One tool's sliding window over FOLDER/volumes.npz, with a model's main network: sliding_windows.py TOOL MODEL FOLDER

Each tool has a process of its own, since pcaunet's settings for the memory allocator would help the others too.
"""

import json
import sys
from functools import partial
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import torch

from pcaunet.model import Model
from pcaunet.networks.unet import main_network

OVERLAP, REPEATS = 0.5, 5


def pcaunet(network, plan, precision="auto"):
    from pcaunet.inference.engine import Engine
    from pcaunet.networks.device import choose_device
    from pcaunet.plan import InferencePlan

    voxels = int(np.prod(plan.patch_size))
    tiled = InferencePlan(flip=False, precision=precision, largest_pass_voxels=voxels, tile_overlap=OVERLAP)
    engine = Engine(network, plan, tiled, choose_device("cpu"))
    return {"default": lambda volume: engine.probabilities(volume)[0] > 0.5}


def pcaunet_float32(network, plan):
    return pcaunet(network, plan, "float32")


def nnunet(network, plan):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(OVERLAP, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.network = network
    predictor.configuration_manager = SimpleNamespace(patch_size=plan.patch_size[::-1])
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=network.outputs.count)

    def logits(batch):
        return predictor.predict_sliding_window_return_logits(batch[0])[None]

    return {"default": partial(gland, network, logits)}


def monai(network, plan):
    from monai.inferers import SlidingWindowInferer

    from pcaunet.inference.tiling import Tiling

    # MONAI's own Gaussian has a floor of 0.001, so it would blend the tiles otherwise than the other two.
    tile = plan.patch_size[::-1]
    inferers = {size: SlidingWindowInferer(tile, size, OVERLAP) for size in (1, 2, 4, 8, 16)}
    for inferer in inferers.values():
        inferer.roi_weight_map = Tiling(tile, tile, OVERLAP).tile_weights()
    return {
        f"sw_batch_size={size}": partial(gland, network, partial(inferer, network=network))
        for size, inferer in inferers.items()
    }


def monai_autocast(network, plan):
    """MONAI with pcaunet's arithmetic, which its user has to ask for."""
    from pcaunet.networks.device import mixed_precision

    def segment(plain, volume):
        with mixed_precision(torch.device("cpu"), "auto"):
            return plain(volume)

    return {setting: partial(segment, plain) for setting, plain in monai(network, plan).items()}


@torch.inference_mode()
def gland(network, logits, volume):
    return (network.outputs.log_odds(logits(torch.from_numpy(volume)[None]))[0, 0] > 0).numpy()


TOOLS = {tool.__name__: tool for tool in (pcaunet, pcaunet_float32, nnunet, monai, monai_autocast)}


def main(tool, model, folder):
    network = main_network(model.plan).load_weights(model.members[0].weights("main")).eval()
    volumes = dict(np.load(folder / "volumes.npz"))
    settings = TOOLS[tool](network, model.plan)
    masks, seconds = {}, {setting: dict.fromkeys(volumes, np.inf) for setting in settings}
    for _ in range(REPEATS):
        for setting, segment in settings.items():
            for name, volume in volumes.items():
                start = perf_counter()
                masks[name] = segment(volume)
                seconds[setting][name] = min(seconds[setting][name], perf_counter() - start)
    np.savez(folder / f"{tool}.npz", **masks)
    totals = {setting: sum(each.values()) for setting, each in seconds.items()}
    figures = {"seconds": min(totals.values()), "by_setting": totals, "torch": torch.__version__}
    (folder / f"{tool}.json").write_text(json.dumps(figures | {"threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main(sys.argv[1], Model.load(sys.argv[2]), Path(sys.argv[3]))

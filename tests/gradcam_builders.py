"""Untrained networks dressed as members of an ensemble, so that heat maps can be tested without training."""

import numpy as np
import torch

from pcaunet.geometry import Grid, Volume
from pcaunet.inference.engine import Engine
from pcaunet.inference.hooks import MemberRun
from pcaunet.networks.unet import main_network
from pcaunet.plan import InferencePlan, NetworkPlan, Plan
from pcaunet.prediction import Detection, Prediction
from pcaunet.scan import Scan

SPACING_MM = (1.0, 1.0, 3.0)


def small_plan(classes=("gland", "lesion"), preset="default", patch_size=(16, 16, 4), largest_pass=2**22, **network):
    levels = {
        "widths": (4, 6, 8),
        "kernels": ((3, 3, 1), (3, 3, 3), (3, 3, 1)),
        "strides": ((1, 1, 1), (2, 2, 1), (2, 2, 2)),
    }
    return Plan(
        preset=preset,
        channels=("t2w", "adc"),
        normalisation={"t2w": "zscore", "adc": "zscore"},
        classes=classes,
        guide=False,
        spacing_mm=SPACING_MM,
        patch_size=patch_size,
        network=NetworkPlan(**levels | network),
        inference=InferencePlan(flip=False, precision="float32", largest_pass_voxels=largest_pass),
    )


def member_run(plan, shape_zyx=(4, 16, 16), seed=0):
    """The weights keep the signal's size from layer to layer, as trained ones do."""
    torch.manual_seed(seed)
    network = main_network(plan)
    for parameter in network.parameters():
        if parameter.ndim == 5:
            torch.nn.init.kaiming_normal_(parameter)
    inputs = np.random.default_rng(0).normal(size=(len(plan.input_names), *shape_zyx)).astype(np.float32)
    engine = Engine(network, plan, plan.inference, torch.device("cpu"))
    grid = Grid(shape_zyx[::-1], SPACING_MM)
    return MemberRun(plan=plan, engine=engine, grid=grid, inputs=inputs, probabilities=engine.probabilities(inputs))


def box_mask(grid, *box):
    array = np.zeros(grid.shape_zyx, np.uint8)
    array[box] = 1
    return Volume(array, grid)


def prediction_with(run, *lesions):
    """These masks are its lesions, and the whole crop is its gland."""
    grid = run.grid
    numbers = sum((number * mask.array for number, mask in enumerate(lesions, 1)), np.zeros(grid.shape_zyx, np.uint8))
    return Prediction(
        scan=Scan(case_id="one", images={"t2w": Volume(run.inputs[0], grid)}),
        grid=grid,
        probabilities={},
        gland=box_mask(grid),
        detection=Detection(
            candidates=Volume(numbers, grid), scores=(0.9,) * len(lesions), threshold=0.5, calibrated=False
        ),
    )

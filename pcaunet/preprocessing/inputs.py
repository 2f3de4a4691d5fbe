"""What the two networks see. Training and prediction both build their inputs from these steps."""

from collections.abc import Mapping, Sequence

import numpy as np

from pcaunet.geometry import Array, Box, Grid
from pcaunet.plan import LocatorPlan, Plan, StagePlan
from pcaunet.preprocessing.intensities import Scaling, standardise
from pcaunet.preprocessing.location import Location
from pcaunet.preprocessing.prior import Prior
from pcaunet.scan import Channel, Scan


def lattice(scan: Scan, stage: StagePlan) -> Grid:
    """The T2W's field of view at a stage's spacing, in the scan's own slice planes."""
    return scan.t2w.grid.canonical().with_spacing(stage.spacing_mm)


def locator_image(scan: Scan, locator: LocatorPlan) -> tuple[Array, Grid]:
    """(1, z, y, x), ready for the locator."""
    grid = lattice(scan, locator)
    image = standardise(scan.t2w, "t2w", "local", grid)[None]
    return Scaling.measure(image, {"t2w": "local"}, {}).apply(image), grid


def main_images(scan: Scan, plan: Plan, grid: Grid) -> dict[str, Array]:
    return {name: standardise(scan.images[name], name, plan.normalisation[name], grid) for name in plan.channels}


def crop_box(grid: Grid, gland_box: Grid | None, plan: Plan, slack_mm: float = 0.0) -> Box:
    """The part of a grid at the plan's spacing that the main network runs on."""
    if gland_box is None or plan.locator is None:
        return grid.box_over(grid)
    if plan.crop.size is None:
        return grid.box_over(gland_box.widened(plan.crop.margin_mm + slack_mm))
    size_zyx = np.array(plan.crop.size[::-1])
    start = np.rint(grid.index_zyx(gland_box.centre_mm) - (size_zyx - 1) / 2).astype(int)
    return grid.box_over(grid.cropped(np.transpose([start, start + size_zyx]).tolist()).widened(slack_mm))


def crop_scaling(crop: Array, plan: Plan, population: Mapping[Channel, Sequence[float]]) -> Scaling:
    return Scaling.measure(crop, {name: plan.normalisation[name] for name in plan.channels}, population)


def context_images(location: Location, plan: Plan, prior: Prior | None, grid: Grid) -> dict[str, Array]:
    """The channels after the scan's own. They follow a patch's shape and escape its changes of intensity."""
    images = {"guide": location.gland.resampled(grid).array} if plan.guide else {}
    if prior:
        images["prior"] = prior.aligned(location.gland, grid).array / np.float32(prior.peak)
    return images

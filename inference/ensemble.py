"""The members of one model, loaded once."""

import numpy as np
import torch

from pcaunet.geometry import Volume
from pcaunet.inference.engine import Engine
from pcaunet.inference.hooks import MemberRun
from pcaunet.model import Model
from pcaunet.networks.unet import locator_network, main_network
from pcaunet.preprocessing.inputs import context_images, crop_box, crop_scaling, lattice, locator_image, main_images
from pcaunet.preprocessing.location import Location
from pcaunet.preprocessing.prior import Prior
from pcaunet.scan import Scan


class Ensemble:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.plan = model, model.plan
        plan, locator = model.plan, model.plan.locator
        self.locators = [
            Engine(
                locator_network(locator.network).load_weights(member.weights("locator")),
                locator,
                plan.inference,
                device,
            )
            for member in model.members
            if locator
        ]
        self.engines = [
            Engine(main_network(plan).load_weights(member.weights("main")), plan, plan.inference, device)
            for member in model.members
        ]
        self.priors = [Prior.from_arrays(member.weights("prior")) if plan.prior else None for member in model.members]

    def locate(self, scan: Scan) -> list[Volume]:
        """Each member's map of the gland over the whole field of view."""
        if self.plan.locator is None:
            return []
        image, grid = locator_image(scan, self.plan.locator)
        return [Volume(locator.probabilities(image)[0], grid) for locator in self.locators]

    def segment(self, scan: Scan, location: Location | None) -> list[MemberRun]:
        whole = lattice(scan, self.plan)
        grid = whole.cropped(crop_box(whole, location.box if location else None, self.plan))
        images = np.stack(list(main_images(scan, self.plan, grid).values()))
        runs = []
        for member, engine, prior in zip(self.model.members, self.engines, self.priors, strict=True):
            context = context_images(location, self.plan, prior, grid) if location else {}
            scaled = crop_scaling(images, self.plan, member.record.population).apply(images)
            inputs = np.stack([*scaled, *context.values()])
            probabilities = engine.probabilities(inputs)
            runs.append(MemberRun(plan=self.plan, engine=engine, grid=grid, inputs=inputs, probabilities=probabilities))
        return runs

"""Locate, segment, vote, find lesions, then run the hooks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from pcaunet.cohort.case import Case
from pcaunet.errors import CaseError
from pcaunet.geometry import Grid, Volume
from pcaunet.inference.ensemble import Ensemble
from pcaunet.inference.hooks import Hook, MemberRun
from pcaunet.inference.lesions import detect
from pcaunet.inference.model_set import ModelLike, ModelSet
from pcaunet.inference.voting import Vote, gland_mask, lowest_agreement, member_vote, pool, zone_mask
from pcaunet.networks.device import choose_device
from pcaunet.prediction import Prediction
from pcaunet.preprocessing.location import Location, choose_location
from pcaunet.preprocessing.registration import align_diffusion
from pcaunet.scan import Scan


class Predictor(ModelSet):
    """Loads one or more models once. Every member of every model has one vote on each class that it knows."""

    def __init__(
        self, model: ModelLike | Sequence[ModelLike] = (), hooks: Sequence[Hook] = (), device: str = "auto"
    ) -> None:
        super().__init__(model)
        self.hooks = tuple(hooks)
        self.device = choose_device(device)
        self.ensembles = [Ensemble(one, self.device) for one in self.models]
        self._detectors = [one for one in self.models if "lesion" in one.plan.classes]

    def predict(self, scan: Scan | Case) -> Prediction:
        prediction, runs = self.predict_with_runs(scan)
        for hook in self.hooks:
            added = hook(prediction, runs)
            maps = {name: volume.resampled(prediction.grid) for name, volume in added.maps.items()}
            prediction = replace(
                prediction,
                maps={**prediction.maps, **maps},
                notes={**prediction.notes, **added.notes},
                warnings=(*prediction.warnings, *added.warnings),
                remarks=(*prediction.remarks, *added.remarks),
            )
        return prediction

    @contextmanager
    def shared(self, lanes: int) -> Iterator[Callable[[Scan], Prediction]]:
        """A `predict` that many threads may call. Cases side by side use the cores better than one spread over them."""
        lanes = 1 if self.hooks else lanes  # Hooks attach to the networks, and need not be thread-safe.
        free, threads = threading.Semaphore(lanes), torch.get_num_threads()

        def predict(scan: Scan) -> Prediction:
            with free:
                torch.set_num_threads(max(threads // lanes, 1))
                return self.predict(scan)

        try:
            yield predict
        finally:
            torch.set_num_threads(threads)

    def predict_with_runs(self, scan: Scan | Case) -> tuple[Prediction, list[MemberRun]]:
        """The prediction before any hook, and what a hook would be given with it."""
        scan = self.load(scan) if isinstance(scan, Case) else scan
        if missing := [name for name in self.channels if name not in scan.images]:
            raise CaseError(
                f"the scan lacks {' and '.join(missing)}", "Give every channel that the model was trained on."
            )
        located = [ensemble.locate(scan) for ensemble in self.ensembles]
        location = _locate([one for some in located for one in some])
        if self.diffusion.register_to_t2w:
            scan = align_diffusion(scan, location.box if location else scan.middle_box)

        runs, votes = [], []
        for ensemble, maps in zip(self.ensembles, located, strict=True):
            for number, run in enumerate(ensemble.segment(scan, location)):
                runs.append(run)
                votes.append(
                    member_vote(run, maps[number].resampled(location.gland.grid) if maps and location else None)
                )
        prediction = self._conclude(scan, votes, runs, location.doubts if location else ())
        _freeze(prediction)
        return prediction, runs

    def _conclude(
        self, scan: Scan, votes: Sequence[Vote], runs: Sequence[MemberRun], warnings: tuple[str, ...]
    ) -> Prediction:
        grid = scan.t2w.grid.covering({volume.grid for vote in votes for volume in vote.values()})
        probabilities, uncertainty = pool(votes, grid)
        if not all(np.isfinite(volume.array).all() for volume in probabilities.values()):
            raise CaseError(
                "the network's output is not finite", "Predict with --device cpu, or train the model again."
            )
        gland = zones = detection = None
        if "gland" in probabilities:
            peak = float(probabilities["gland"].array.max())
            gland = gland_mask(probabilities["gland"], 0.5 if peak >= 0.5 else peak / 2)
            if peak < 0.5:
                warnings += (f"no voxel is more than {peak:.0%} likely to be prostate; the gland is a guess",)
            if "pz" in probabilities:
                zones = zone_mask(gland, probabilities["pz"], probabilities["tz"])
        if self._detectors:
            calibration = self._detectors[0].calibration if len(self._detectors) == 1 else None
            detection = detect(probabilities["lesion"], self._detectors[0].plan.detection, calibration)
        return Prediction(
            scan=scan,
            grid=grid,
            probabilities=probabilities,
            gland=gland,
            zones=zones,
            detection=detection,
            maps={"uncertainty": uncertainty, **_prior_map(runs, grid)},
            member_agreement=lowest_agreement(votes),
            warnings=warnings,
        )


def _freeze(prediction: Prediction) -> None:
    """So that no hook can change a result."""
    masks = (prediction.gland, prediction.zones, prediction.detection.candidates if prediction.detection else None)
    for volume in filter(None, (*prediction.probabilities.values(), *prediction.maps.values(), *masks)):
        volume.array.flags.writeable = False


def _locate(maps: Sequence[Volume]) -> Location | None:
    if not maps:
        return None
    return choose_location(maps[0].with_array(np.mean([one.resampled(maps[0].grid).array for one in maps], 0)))


def _prior_map(runs: Sequence[MemberRun], grid: Grid) -> dict[str, Volume]:
    """As the networks saw it, with its peak at 1."""
    priors = [Volume(run.inputs[-1], run.grid).resampled(grid).array for run in runs if run.plan.prior]
    return {"prior": Volume(np.mean(priors, 0), grid)} if priors else {}

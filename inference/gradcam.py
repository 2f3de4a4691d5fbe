"""Grad-CAM for a segmentation ensemble, as a hook."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike, fspath
from typing import Any, cast, get_args

import numpy as np

from pcaunet.errors import CaseError, PcaunetError
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.inference.attribution import Method, Probe, layer_names
from pcaunet.inference.hooks import HookResult, MemberRun
from pcaunet.inference.voxel_sets import MaskFiles, Voxels, describe, voxel_parts
from pcaunet.plan import CLASSES, ClassName, Plan
from pcaunet.prediction import Prediction

LAST_LAYER = "decoder.0"
DEFAULT_LAYER = "encoder.0"
"""The best in the deletion test, apart from the last, which only repeats the logit."""
_LEAST_SEEN = 0.95


@dataclass(frozen=True)
class HeatMap:
    volume: Volume
    """From 0 to 1."""
    raw_peak: float
    """What the ensemble's mean was divided by."""
    input_shares: dict[str, dict[str, float]]
    """By part of the voxel set, then by input channel."""


@dataclass(frozen=True, repr=False)
class GradCAM:
    """Adds the map gradcam_<class>, from 0 to 1, and notes on it. What is left as None follows from the model."""

    class_name: ClassName | None = None
    """By default the lesion where the model has one, else the gland."""
    layer: str | None = None
    """encoder.<level>, decoder.<level>, nested.<level>_<column> or "last"."""
    voxels: Voxels | str | PathLike[str] = "predicted"
    """Or a lesion's number, or a mask: a Volume, or a path in which {case} stands for the case's id."""
    method: Method | None = None
    input_shares: bool = True
    """Whether to note each input channel's share, which takes one backward pass for each lesion."""
    name: str | None = None
    """Of the map, to tell two hooks for one class apart."""

    def __post_init__(self) -> None:
        for what, value, known in (("class", self.class_name, CLASSES), ("method", self.method, get_args(Method))):
            if value is not None and value not in known:
                raise PcaunetError(f"Grad-CAM knows no {what} '{value}'. Choose from {', '.join(known)}.")
        if self.name is not None and not re.fullmatch(r"gradcam_[\w-]+", self.name):
            raise PcaunetError(f"'{self.name}' cannot name a heat map. Use gradcam_ and then letters or digits.")
        if isinstance(self.voxels, str | PathLike) and self.voxels != "predicted":
            object.__setattr__(self, "voxels", MaskFiles(fspath(self.voxels)))
        elif isinstance(self.voxels, int | np.integer):
            object.__setattr__(self, "voxels", int(self.voxels))
            if cast(int, self.voxels) < 1 or self.class_name not in (None, "lesion"):
                raise PcaunetError("a number chooses one lesion, counted from 1. Give it with the class lesion.")
        elif not isinstance(self.voxels, str | Volume | MaskFiles):
            raise PcaunetError("a mask for Grad-CAM needs its place in the patient. Give a Volume or a file's path.")

    def __repr__(self) -> str:
        shown = (f"{field.name}={describe(getattr(self, field.name))}" for field in fields(self))
        return f"GradCAM({', '.join(shown)})"

    def __call__(self, prediction: Prediction, runs: Sequence[MemberRun]) -> HookResult:
        class_name = self.check([run.plan for run in runs])
        probes = [Probe.of(run, class_name) for run in runs if class_name in run.plan.classes]
        parts = voxel_parts(cast(Voxels, self.voxels), class_name, prediction)
        heat = self.heat_map(probes, parts, prediction.grid)

        name = self.name or f"gradcam_{class_name}"
        volume_ml = sum(part.volume_ml for part in parts.values())
        seen_ml = sum(float(part.resampled(probes[0].run.grid).array.sum()) for part in parts.values())
        seen_ml *= probes[0].run.grid.voxel_ml
        warnings: list[str] = []
        remarks: list[str] = []
        if not parts:
            # A case without lesions is an ordinary result.
            is_negative = class_name == "lesion" and self.voxels == "predicted"
            (remarks if is_negative else warnings).append(f"{name} is empty: {self._why_no_voxels(class_name)}")
        elif not seen_ml:
            warnings.append(f"{name} is empty: its voxels lie outside the crop that the network sees")
        elif not heat.raw_peak:
            warnings.append(f"{name} is empty: nothing in the chosen layer speaks for the class")
        elif seen_ml < _LEAST_SEEN * volume_ml:
            warnings.append(f"{name} explains only the {seen_ml / volume_ml:.0%} of its voxels that the network sees")
        notes: dict[str, Any] = {
            "class": class_name,
            **self.describe([probe.run.plan for probe in probes]),
            "voxels": list(parts),
            "volume_ml": round(volume_ml, 4),
            "members": len(probes),
            "empty": not heat.raw_peak,
            "raw_peak": heat.raw_peak,
            "input_shares": heat.input_shares,
        }
        return HookResult(
            maps={name: heat.volume}, notes={name: notes}, warnings=tuple(warnings), remarks=tuple(remarks)
        )

    def check(self, plans: Sequence[Plan]) -> ClassName:
        """The class to explain. Raises unless these models have it, and the layer."""
        known = [name for name in CLASSES if any(name in plan.classes for plan in plans)]
        lesion = "lesion" in known or isinstance(self.voxels, int)
        class_name = self.class_name or ("lesion" if lesion else "gland")
        if class_name not in known:
            raise PcaunetError(
                f"Grad-CAM cannot explain the class {class_name}: the model's main network does not predict it. "
                f"Choose from {', '.join(known)}."
            )
        for plan in plans:
            layers = layer_names(plan.network)
            if class_name in plan.classes and self.layer_for(plan) not in layers:
                raise PcaunetError(f"the model has no layer '{self.layer}'. Choose from last, {', '.join(layers)}.")
        return class_name

    def layer_for(self, plan: Plan) -> str:
        if self.layer is None and plan.preset != "gunashekar2022":
            return DEFAULT_LAYER
        return LAST_LAYER if self.layer in (None, "last") else str(self.layer)

    def method_for(self, plan: Plan) -> Method:
        return self.method or ("gradcam" if plan.preset == "gunashekar2022" else "hirescam")

    def describe(self, plans: Sequence[Plan]) -> dict[str, str]:
        """The layer and the method, which may differ from model to model."""
        choices = {"layer": self.layer_for, "method": self.method_for}
        return {key: ", ".join(dict.fromkeys(map(choose, plans))) for key, choose in choices.items()}

    def heat_map(self, probes: Sequence[Probe], parts: Mapping[str, Volume], grid: Grid) -> HeatMap:
        """The members' mean on `grid`, normalised once."""
        total = np.zeros(grid.shape_zyx, np.float32)
        shares: dict[str, list[dict[str, float]]] = {name: [] for name in parts}
        for probe in probes if parts else ():
            plan = probe.run.plan
            weights = voxel_weights(parts, probe.run.grid)
            found = probe.attribute(weights, self.layer_for(plan), self.method_for(plan), self.input_shares)
            total += Volume(found.heat, probe.run.grid).resampled(grid).array / len(probes)
            for name, sums in zip(parts, () if found.by_input is None else found.by_input, strict=False):
                if sums.any():
                    shares[name].append(dict(zip(plan.input_names, (sums / sums.sum()).tolist(), strict=True)))
        peak = float(total.max())
        if not np.isfinite(peak):
            raise CaseError("the network's gradients are not finite", "Train the model again.")
        mean_shares = {name: _mean(members) for name, members in shares.items() if members}
        return HeatMap(Volume(total / (peak or 1), grid), peak, mean_shares)

    def _why_no_voxels(self, class_name: ClassName) -> str:
        if isinstance(self.voxels, int):
            return f"there is no lesion {self.voxels}"
        return f"no {class_name} was predicted" if self.voxels == "predicted" else "the given mask is empty"


def voxel_weights(parts: Mapping[str, Volume], grid: Grid) -> Array:
    """(part, z, y, x), adding up to 1 for equation 5's mean. A voxel counts by how much of it the set covers."""
    covered = np.stack([part.resampled(grid).array for part in parts.values()])
    return covered / (covered.sum() or 1)


def _mean(members: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """A channel that a member lacks has no share in it."""
    channels = dict.fromkeys(channel for member in members for channel in member)
    return {channel: round(float(np.mean([member.get(channel, 0) for member in members])), 4) for channel in channels}

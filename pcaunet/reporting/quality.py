"""Quality control: is this scan like those that the model was trained on, and is the gland believable?"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field

from pcaunet.documents import Document
from pcaunet.fingerprint import Spread, measures
from pcaunet.geometry import Volume
from pcaunet.model import Model
from pcaunet.prediction import Prediction
from pcaunet.preprocessing.measuring import measure_scan
from pcaunet.preprocessing.registration import LARGE_SHIFT_MM, align_diffusion
from pcaunet.reporting.vocabulary import describe, rounded
from pcaunet.scan import CHANNELS


class Tolerance(NamedTuple):
    ratio: float = 1.0
    margin: float = 0.0

    def around(self, low: float, high: float, times: float = 1.0) -> tuple[float, float]:
        ratio, margin = self.ratio**times, self.margin * times
        return low / ratio - margin, high * ratio + margin


TOLERANCES = {
    **{f"{channel}_{name}_mm": Tolerance(1.25) for channel in CHANNELS for name in ("in_plane", "slice")},
    "high_b": Tolerance(1.1),
    "hbv_weighting": Tolerance(margin=100.0),
    "adc_median": Tolerance(1.1),
    "gland_ml": Tolerance(1.6),
}
"""How far a scan may lie beyond the training cohort. T2W and high-b values have no scale to compare."""

LIMITS = {
    "diffusion_shift_mm": (0.0, 3.0, "the diffusion images lay {:.1f} mm from the T2W at the gland"),
    "gland_ml": (10.0, 300.0, "the gland's volume of {:.1f} mL is implausible"),
    "gland_at_edge": (0.0, 0.3, "the gland is cut off or overdrawn: {:.0%} of its largest section meets the edge"),
    "gland_fill": (0.28, 0.75, "the gland's shape is implausible: it fills {:.0%} of the box around it"),
    "gland_elongation": (1.0, 2.2, "the gland's shape is implausible: it is {:.1f} times as long as it is wide"),
    "gland_certainty": (0.75, 1.0, "the model is unsure of the gland: it expects a Dice of only {:.2f}"),
    "member_agreement": (0.8, 1.0, "the folds disagree: one's gland has a Dice of only {:.2f} with the ensemble's"),
}
"""Limits that hold whatever the training cohort. An ellipsoid fills 52% of its box."""

_EDGE_MM = 2.9
"""A network rounds a cut gland off a pixel or two short of the edge. This is less than the usual slice."""


class Quality(Document):
    warnings: tuple[str, ...] = ()
    measures: dict[str, float] = Field(default_factory=dict)
    flagged: tuple[str, ...] = ()
    """The measures that are out of bounds."""
    training: dict[str, Spread] = Field(default_factory=dict)
    """The training cohort's spread of each measure that was compared with it."""


def check_quality(prediction: Prediction, models: Sequence[Model]) -> Quality:
    gland = prediction.gland
    found = {
        name: value for name, value in measures(measure_scan(prediction.scan, gland)).items() if name in TOLERANCES
    }
    found |= dict(_prediction_measures(prediction))
    training: dict[str, Spread] = {}
    problems: dict[str, str] = {}
    for model in models:
        for name, spread in model.card.cohort.spreads.items():
            if name not in found or name not in TOLERANCES or name in problems:
                continue
            if name == "t2w_in_plane_mm" and max(found[name], spread.median) <= model.plan.spacing_mm[0]:
                continue  # Both are averaged down to the network's pixels, and then look alike.
            training.setdefault(name, spread)
            low, high = _accepted_range(name, spread)
            if not low <= found[name] <= high:
                training[name], problems[name] = spread, _unlike_training(name, found[name], spread)
    for name, (low, high, message) in LIMITS.items():
        if name in found and not low <= round(found[name], 6) <= high:
            problems[name] = message.format(found[name])
    flagged = tuple(problems)
    if "diffusion_shift_mm" in problems:
        if prediction.scan.diffusion_shift_mm is None:
            problems["diffusion_shift_mm"] += ", and the plan leaves them there"
        elif found["diffusion_shift_mm"] > LARGE_SHIFT_MM:
            del problems["diffusion_shift_mm"]  # Registration has said so.
        else:
            problems["diffusion_shift_mm"] += ", and were moved"
    return Quality(warnings=tuple(problems.values()), measures=found, flagged=flagged, training=training)


def _accepted_range(name: str, spread: Spread) -> tuple[float, float]:
    """The training range and a tolerance. A few freak training scans stretch it by one more tolerance at most."""
    low, high = TOLERANCES[name].around(spread.p05, spread.p95)
    return TOLERANCES[name].around(max(spread.low, low), min(spread.high, high))


def _unlike_training(name: str, value: float, spread: Spread) -> str:
    title, unit = describe(name)
    usual = " to ".join(dict.fromkeys(map(rounded, (spread.p05, spread.p95))))
    return f"unlike the training scans: {title} is {rounded(value)} {unit}, against their usual {usual}"


def _prediction_measures(prediction: Prediction) -> Iterator[tuple[str, float]]:
    scan, gland = prediction.scan, prediction.gland
    box = gland.bounding_box() if gland else None
    shift_mm = scan.diffusion_shift_mm
    if shift_mm is None and len(scan.images) > 1:
        around = gland.grid.cropped(box) if gland and box else scan.middle_box
        shift_mm = align_diffusion(scan, around).diffusion_shift_mm
    if shift_mm is not None:
        yield "diffusion_shift_mm", float(np.linalg.norm(shift_mm))
    if prediction.member_agreement is not None:
        yield "member_agreement", prediction.member_agreement
    if gland:
        yield "gland_ml", gland.volume_ml
    if gland and box:
        inside = gland.cropped(box)
        mask = inside.array > 0
        yield "gland_fill", float(mask.mean())
        yield "gland_elongation", max(inside.grid.extent_mm) / min(inside.grid.extent_mm)
        yield "gland_at_edge", _share_at_edge(inside.with_array(mask), scan.t2w)
        if probability := prediction.probabilities.get("gland"):
            # The Dice that the mask would reach on average, if the probabilities were true.
            hits = float(probability.cropped(box).array[mask].sum())
            yield "gland_certainty", 2 * hits / (float(probability.array.sum()) + int(mask.sum()))


def _share_at_edge(gland: Volume, t2w: Volume) -> float:
    """The gland's largest section at a face of the scan, as a share of its largest section parallel to that face."""
    shares = []
    for axis, (start, stop) in enumerate(t2w.grid.box_over(gland.grid)):
        sections = gland.array.sum(tuple({0, 1, 2} - {axis}))
        from_face = np.minimum(np.arange(start, stop), t2w.array.shape[axis] - 1 - np.arange(start, stop))
        near = (from_face == 0) | ((from_face + 0.5) * t2w.grid.spacing_mm[2 - axis] < _EDGE_MM)
        shares.append(float(sections[near].max(initial=0) / sections.max()))
    return max(shares)

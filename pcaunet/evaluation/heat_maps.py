"""Scoring heat maps: against a reference, against each other, and over a cohort."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pcaunet.documents import Document
from pcaunet.evaluation.figures import interval, resample_patients
from pcaunet.files import write_json
from pcaunet.geometry import Array
from pcaunet.tables import write_table

THRESHOLDS = tuple(step / 20 for step in range(20))
"""The values of δ."""
_HOT = 0.05
_BINS = 32
_WINDOW = 7
_BOOTSTRAPS = 1000


def min_max(heat: Array) -> Array:
    """A flat map becomes 0."""
    return (heat - heat.min()) / (np.ptp(heat) or 1)


def iou_curve(heat: Array, reference: Array, missed_voxels: int = 0) -> Array:
    """Gunashekar's equation 6 at each δ. The reference is not empty; `missed_voxels` of it lie off the array."""
    normalised = min_max(heat)
    inside, outside = normalised[reference != 0], normalised[(reference == 0) & (normalised > 0)]
    total = inside.size + missed_voxels
    return np.array([np.sum(inside > delta) / (total + np.sum(outside > delta)) for delta in THRESHOLDS])


def similarity(first: Array, second: Array) -> dict[str, float]:
    """Of two maps after min-max normalisation. Mutual information is in bits.

    Any two maps of a small lesion are alike in being cold nearly everywhere, so "ssim_hot" leaves that part out.
    """
    from skimage.metrics import structural_similarity

    first, second = min_max(first), min_max(second)
    window = min(_WINDOW, (min(first.shape) - 1) // 2 * 2 + 1)
    ssim, by_voxel = structural_similarity(
        first, second, win_size=window, data_range=1, full=True, use_sample_covariance=window > 1
    )
    hot = np.maximum(first, second) > _HOT
    rows, columns = (np.minimum(heat.ravel() * _BINS, _BINS - 1).astype(int) for heat in (first, second))
    joint = np.bincount(rows * _BINS + columns, minlength=_BINS**2).reshape(_BINS, _BINS) / first.size
    return {
        "ssim": float(ssim),
        "ssim_hot": float(by_voxel[hot].mean()) if hot.any() else 1.0,
        "mutual_information": float(special.rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum() / np.log(2)),
    }


def score_lost(curve: Array, deleted: Sequence[float]) -> float:
    """The area over a deletion curve, which starts with nothing deleted, as a mean fall in probability."""
    return float(np.trapezoid(curve[0] - curve, [0, *deleted]) / deleted[-1])


class Measurement(NamedTuple):
    class_name: str
    test: str
    series: str
    step: str
    value: float


class CaseExplanation(Document):
    case_id: str
    patient: str
    key: str = ""
    """Changes with all that the measurements depend on."""
    measurements: tuple[Measurement, ...] = ()
    failure: str | None = None
    warnings: tuple[str, ...] = ()
    seen_in_training: bool = False
    simulated: bool = False


@dataclass(frozen=True)
class Explanation:
    cases: Sequence[CaseExplanation]
    settings: Mapping[str, Any]
    simulated_model: bool

    @property
    def failures(self) -> dict[str, str]:
        return {case.case_id: case.failure for case in self.cases if case.failure}

    @property
    def caveats(self) -> list[str]:
        counts = {
            "are simulated": sum(case.simulated for case in self.cases),
            "were seen in training": sum(case.seen_in_training for case in self.cases),
            "failed, and are left out": len(self.failures),
        }
        found = [f"{count} of {len(self.cases)} cases {what}." for what, count in counts.items() if count]
        return ["The model was trained on simulated scans."] * self.simulated_model + found

    @cached_property
    def figures(self) -> dict[str, Any]:
        """As figures[class][test][series][step]["value"]: the mean over cases, with "low", "high" and "cases"."""
        values: dict[tuple[str, ...], list[tuple[str, float]]] = defaultdict(list)
        for case in self.cases:
            for one in case.measurements:
                values[one[:4]].append((case.patient, one.value))
        figures: dict[str, Any] = {}
        for (class_name, test, series, step), found in values.items():
            patients, numbers = zip(*found, strict=True)
            draws = resample_patients(patients, _BOOTSTRAPS * (len(set(patients)) > 1), 0)
            figure = interval(draws @ numbers / draws.sum(1)) | {"cases": len(found)}
            figures.setdefault(class_name, {}).setdefault(test, {}).setdefault(series, {})[step] = figure
        return figures

    def save(self, folder: Path) -> None:
        columns = ("case_id", "class", *Measurement._fields[1:])
        rows = (
            dict(zip(columns, (case.case_id, *one), strict=True)) for case in self.cases for one in case.measurements
        )
        write_table(folder / "measurements.csv", rows, columns)
        facts = {"notes": self.caveats, "cases": len(self.cases), "failed": self.failures, "settings": self.settings}
        write_json(folder / "metrics.json", facts | self.figures)

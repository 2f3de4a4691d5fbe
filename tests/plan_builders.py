"""Plans small enough to train in a test."""

from pcaunet.fingerprint import CaseFingerprint, Intensities
from pcaunet.planning.decisions import Decisions
from pcaunet.planning.fingerprint import make_fingerprint
from pcaunet.planning.planner import make_plan

TINY = {
    "budget": "cpu",
    "spacing_mm": (2.0, 2.0, 4.0),
    "patch_size": (24, 24, 8),
    "network.widths": (8, 12),
    "network.strides": ((1, 1, 1), (2, 2, 2)),
    "training.batch_size": 3,
    "training.steps_per_epoch": 3,
    "locator.spacing_mm": (4.0, 4.0, 4.0),
    "locator.patch_size": (16, 16, 12),
    "locator.network.widths": (8, 12, 16),
    "locator.network.strides": ((1, 1, 1), (2, 2, 2), (2, 2, 2)),
    "locator.training.batch_size": 2,
    "locator.training.steps_per_epoch": 3,
}


def case_fingerprint(number, *, patient=None, positive=False, labelled=("gland", "pz", "tz", "lesion"), **changes):
    volumes_ml = {"gland": 30.0 + number % 50, "pz": 10.0, "tz": 20.0, "lesion": 1.5 * positive}
    channels = ("t2w", "adc", "hbv")
    content = {
        "case_id": f"case{number:04d}",
        "patient": patient or f"patient{number}",
        "scan_hash": f"hash{number}",
        "size_xyz": (384, 384, 21),
        "obliquity_degrees": 10,
        "spacing_mm": dict(zip(channels, [(0.5, 0.5, 3.0), (2, 2, 3), (2, 2, 3)], strict=True)),
        "intensities": dict.fromkeys(channels, Intensities(mean=1000, std=300, p01=100, median=1000, p99=2000)),
        "volumes_ml": {name: volumes_ml[name] for name in labelled},
        "positive": positive if "lesion" in labelled else None,
        "lesion_reach_mm": 5.0 if positive and {"gland", "lesion"} <= set(labelled) else None,
    }
    if "gland" in labelled:
        content |= {"gland_extent_mm": (55, 45, 45), "gland_offset_mm": (0, 5, 0)}
    return CaseFingerprint(**content | changes)


def planned(cases=20, preset="default", settings=None, **changes):
    """The plan for a made-up cohort in which every third case is positive."""
    measured = [case_fingerprint(number, positive=number % 3 == 0, **changes) for number in range(cases)]
    return make_plan(make_fingerprint(measured, {}), Decisions(preset, {"budget": "cpu", **(settings or {})}))

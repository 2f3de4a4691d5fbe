"""From a fingerprint to a plan, with a reason for each decision."""

import shutil
from collections.abc import Sequence

import numpy as np

from pcaunet.cohort.case import Case
from pcaunet.errors import PcaunetError
from pcaunet.fingerprint import CohortSummary, Fingerprint
from pcaunet.geometry import Size, Vector, as_size, as_vector
from pcaunet.model import BUNDLED_FOLDER
from pcaunet.plan import CLASSES, DiffusionPlan, Plan
from pcaunet.planning.capacity import size_locator, size_main_stage
from pcaunet.planning.decisions import Decisions
from pcaunet.preprocessing.loading import describe_diffusion
from pcaunet.scan import CHANNELS, Channel

LEAST_MARGIN_MM, WIDEST_MARGIN_MM = 12.0, 30.0
_LOCATOR_ERROR_MM = 4.0
_ENOUGH_GLANDS = 20
"""With fewer, where most cases lack one, the bundled locator is the safer choice."""
_LARGEST_NATIVE_PATCH = {"cpu": 96 * 96 * 16, "gpu": 256 * 256 * 32}
_NORMALISATION = {
    "t2w": ("local", "T2W has no fixed scale and follows the coil's sensitivity: divided by its local mean."),
    "adc": ("population", "ADC is quantitative: one mean and deviation for all, from the fold's training cases."),
    "hbv": ("zscore", "High-b has no fixed scale: z-scored in the crop."),
}


def plan_reading(decisions: Decisions, cases: Sequence[Case]) -> tuple[tuple[Channel, ...], DiffusionPlan]:
    """What must be settled before the cohort can be read."""
    offered = {channel for case in cases for channel in case.available_channels()} | {"t2w"}
    found = tuple(channel for channel in CHANNELS if channel in offered)
    channels = decisions.decide("channels", found, f"The cohort has {', '.join(found)}.")
    high_b = decisions.values.get("diffusion.high_b", DiffusionPlan().high_b)
    diffusion, reason = describe_diffusion(cases, high_b) if len(channels) > 1 else (DiffusionPlan(), "")
    if len(channels) > 1:
        decisions.decide("diffusion.adc_source", diffusion.adc_source, reason)
        decisions.decide("diffusion.hbv_source", diffusion.hbv_source, "See diffusion.adc_source.")
    return channels, DiffusionPlan(**decisions.section("diffusion"))


def make_plan(fingerprint: Fingerprint, decisions: Decisions) -> Plan:
    cohort = fingerprint.summary
    if "budget" not in decisions.values:
        has_gpu = _has_gpu()
        decisions.decide(
            "budget", "gpu" if has_gpu else "cpu", f"This machine has {'a' if has_gpu else 'no'} CUDA GPU."
        )
    channels = decisions.decide("channels", tuple(fingerprint.cases[0].spacing_mm), "The cohort has these.")
    for channel in channels:
        decisions.decide(f"normalisation.{channel}", *_NORMALISATION[channel])
    _decide_classes(fingerprint, decisions)
    _decide_cascade(cohort, decisions)

    native_mm = [cohort.spreads[f"t2w_{name}_mm"].median for name in ("in_plane", "in_plane", "slice")]
    spacing_mm = decisions.decide("spacing_mm", as_vector(np.round(native_mm, 3)), "The cohort's median T2W spacing.")
    decisions.decide(
        "patch_size",
        _native_patch(cohort, spacing_mm, decisions.values["budget"]),
        "Holds 95% of the glands with a margin, shrunk to the budget's memory.",
    )
    size_main_stage(cohort, decisions)
    if decisions.values.get("locator.source") == "bundled":
        _take_bundled_locator(decisions)
    elif not decisions.is_off("locator"):
        size_locator(cohort, decisions)
    return decisions.plan()


def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):  # Spares planning torch's import.
        return False
    import torch

    return torch.cuda.is_available()


def _decide_classes(fingerprint: Fingerprint, decisions: Decisions) -> None:
    cohort = fingerprint.summary
    present = tuple(name for name in CLASSES if f"{name}_ml" in cohort.spreads)
    if not {"pz", "tz"} <= set(present):
        present = tuple(name for name in present if name not in ("pz", "tz"))
    counts = ", ".join(f"{name} in {cohort.labelled[name]}" for name in present)
    reason = f"Of {cohort.cases} cases the cohort labels {counts}. A missing label is unknown, not background."
    wanted = decisions.decide("classes", present, reason)
    classes = tuple(name for name in wanted if name in present)
    if not classes or ("classes" in decisions.settings and classes != wanted):
        missing = " or ".join(name for name in wanted if name not in present) or "gland, zone or lesion"
        raise PcaunetError(f"no case has a {missing} mask with anything in it. Add such labels, or plan other classes.")
    if classes != wanted:
        decisions.overrule("classes", classes, f"Those of the preset's classes that are labelled. {reason}")
    if "lesion" in classes:
        found = sorted({value for case in fingerprint.cases for value in case.lesion_values})
        decisions.decide("training.loss.lesion_dice_weight", 0.0, "Cross-entropy alone ranked simulated lesions best.")
        decisions.decide("lesion_values", None, f"Every value but 0 counts as lesion; the masks hold {found}.")


def _decide_cascade(cohort: CohortSummary, decisions: Decisions) -> None:
    if decisions.is_off("locator"):
        for key, off in (("guide", False), ("prior", None), ("crop.size", None), ("bundled_anatomy", False)):
            decisions.overrule(key, off, "It needs a located gland.")
        return
    glands = cohort.labelled.get("gland", 0)
    counted = f"{glands} of {cohort.cases} cases have a gland mask"
    if glands < min(_ENOUGH_GLANDS, cohort.cases / 2):
        decisions.decide("locator.source", "bundled", f"{counted}, so the bundled anatomy model locates the gland.")
    source = decisions.decide("locator.source", "cohort", f"{counted}, so a locator is trained on them.")
    if source == "cohort" and not glands:
        raise PcaunetError("no case has a gland mask to train a locator on. Add some, or --set locator.source=bundled.")
    decisions.decide("guide", True, "A patch may be smaller than the gland, so the located gland gives it context.")
    _decide_margin(cohort, decisions)
    _decide_prior(cohort, decisions)


def _decide_margin(cohort: CohortSummary, decisions: Decisions) -> None:
    usual = f"{LEAST_MARGIN_MM:g} mm holds 99% of PI-CAI's lesion voxels"
    if reach := cohort.spreads.get("lesion_reach_mm"):
        decisions.decide(
            "crop.margin_mm",
            float(np.clip(np.ceil(reach.high + _LOCATOR_ERROR_MM), LEAST_MARGIN_MM, WIDEST_MARGIN_MM)),
            f"Lesions reach {reach.high:.1f} mm beyond the gland's box, plus {_LOCATOR_ERROR_MM:g} mm for the "
            f"locator's error. {usual} and is the least; {WIDEST_MARGIN_MM:g} is the most.",
        )
    elif "lesion" in decisions.values["classes"]:
        reason = f"No case shows how far lesions reach. {usual}; the rest is for the locator's error."
        decisions.decide("crop.margin_mm", LEAST_MARGIN_MM + _LOCATOR_ERROR_MM, reason)
    else:
        decisions.decide("crop.margin_mm", LEAST_MARGIN_MM, "Room for the locator's error, and for context.")


def _decide_prior(cohort: CohortSummary, decisions: Decisions) -> None:
    has_lesions, has_zones = "lesion_ml" in cohort.spreads, "pz" in cohort.labelled
    if decisions.values["locator.source"] == "bundled" and has_lesions:
        why = "The cohort has few gland masks or none"
    elif not has_zones and decisions.values.get("prior.mu"):
        why = "This prior needs zones, and the cohort has none"
    else:
        why = ""
    if why:
        reason = f"{why}, so the bundled model supplies glands and zones for crops and the prior, never as targets."
        decisions.decide("bundled_anatomy", True, reason)
    outlined = decisions.values.get("bundled_anatomy", False)
    placed = "lesion_reach_mm" in cohort.spreads or (outlined and has_lesions)

    if not placed and "prior.mu" not in decisions.values:
        decisions.decide("prior", None, "No case has both a gland and a lesion.")
    elif decisions.is_off("prior"):
        return
    elif has_zones or outlined:
        decisions.decide("prior.mu", 0.01, "Saha's hybrid prior, the best of the paper's three.")
    elif placed and not decisions.values.get("prior.mu"):
        decisions.decide("prior.mu", 0.0, "The cohort has no zones, so this is the prevalence prior.")
    else:
        raise PcaunetError("this prior needs zone masks, or for prior.mu=0 lesions. Add them, or --set prior=none.")


def _take_bundled_locator(decisions: Decisions) -> None:
    locator = Plan.load(BUNDLED_FOLDER / "plan.json").locator
    for key in ("spacing_mm", "patch_size", "network"):
        decisions.overrule(f"locator.{key}", getattr(locator, key), "As in the bundled model.")


def _native_patch(cohort: CohortSummary, spacing_mm: Vector, budget: str) -> Size:
    if "gland_extent_x_mm" in cohort.spreads:
        extent_mm = [cohort.spreads[f"gland_extent_{axis}_mm"].p95 + 2 * LEAST_MARGIN_MM for axis in "xyz"]
    else:
        extent_mm = [cohort.spreads[f"field_of_view_{axis}_mm"].median for axis in "xyz"]
    step = np.where(np.array(spacing_mm) > 2 * min(spacing_mm), 4, 16 if budget == "cpu" else 32)
    patch = np.ceil(np.divide(extent_mm, spacing_mm) / step) * step
    while patch.prod() > _LARGEST_NATIVE_PATCH[budget]:
        longest = np.argmax(patch * spacing_mm * (patch > step))
        patch[longest] -= step[longest]
    return as_size(patch)

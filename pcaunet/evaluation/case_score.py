"""One case against its references."""

import numpy as np
from pydantic import Field

from pcaunet.documents import Document
from pcaunet.errors import CaseError
from pcaunet.evaluation.matching import Components, Matches, candidates_in, match
from pcaunet.evaluation.overlap import Overlap, measure_overlap
from pcaunet.geometry import Grid, Volume
from pcaunet.scan import PZ, TZ, Labels


class CaseScore(Document):
    """All that the figures need of a case. The cohort's own reference is "lesion", and a further one "lesion:NAME"."""

    case_id: str
    patient: str
    outputs: tuple[str, ...] = ()
    """The volumes that the prediction had."""
    overlaps: dict[str, Overlap] = Field(default_factory=dict)
    """By class, where the reference has any of it."""
    positive: dict[str, bool] = Field(default_factory=dict)
    """By reference, where it is known."""
    case_score: float | None = None
    matches: dict[str, Matches] = Field(default_factory=dict)
    """Of every candidate, by reference."""
    lesion_count: int | None = None
    """Above the operating point."""
    reported: dict[str, Matches] = Field(default_factory=dict)
    """Of the lesions above the operating point, by reference."""
    failure: str | None = None
    """Why there is no prediction."""
    warnings: tuple[str, ...] = ()
    simulated: bool = False
    seen_in_training: bool = False


def score_case(
    case_id: str,
    patient: str,
    labels: Labels,
    positive: bool | None,
    *,
    gland: Volume | None = None,
    zones: Volume | None = None,
    lesions: Volume | None = None,
    detection_map: Volume | None = None,
    simulated: bool = False,
    seen_in_training: bool = False,
) -> CaseScore:
    """Scores whatever both sides have. Without `lesions`, every candidate counts towards the lesion Dice."""
    given = {"gland": gland, "zones": zones, "lesions": lesions, "detection_map": detection_map}
    outputs = {name: volume for name, volume in given.items() if volume is not None}
    volumes = [*_labelled(labels), *outputs.values()]
    if not all(volume.grid.matches(volumes[0].grid) for volume in volumes[1:]):
        raise CaseError("the prediction and its reference lie on different grids", "Resample one onto the other.")

    outlines = _outlines(labels, positive)
    references = {name: Components.of(outline) for name, outline in outlines.items()}
    if positive is False and "lesion" not in references:
        references["lesion"] = Components.none()
    status = {name: bool(reference.voxels.size) for name, reference in references.items()}

    pairs = [("gland", gland or zones, labels.gland, None), ("pz", zones, labels.zones, PZ)]
    pairs += [("tz", zones, labels.zones, TZ)]
    pairs += [(name, lesions or detection_map, outline, None) for name, outline in outlines.items() if status[name]]
    overlaps = {
        name: measure_overlap(_mask(predicted, value), expected)
        for name, predicted, label, value in pairs
        if predicted and label and (expected := _mask(label, value)).array.any()
    }
    candidates = candidates_in(detection_map) if detection_map else None
    shown = Components.of(_mask(lesions)) if lesions else None
    return CaseScore(
        case_id=case_id,
        patient=patient,
        outputs=tuple(outputs),
        overlaps=overlaps,
        positive=status if positive is None else status | {"lesion": positive},
        case_score=candidates.values.max(initial=0) if candidates else None,
        matches={name: match(candidates, reference) for name, reference in references.items()} if candidates else {},
        lesion_count=len(shown.sizes) if shown else None,
        reported={name: match(shown, reference) for name, reference in references.items()} if shown else {},
        warnings=labels.warnings,
        simulated=simulated,
        seen_in_training=seen_in_training,
    )


def score_failure(
    case_id: str, patient: str, labels: Labels, positive: bool | None, reason: str, *, simulated: bool = False
) -> CaseScore:
    """A case with no prediction: empty masks, every lesion missed, and on a negative one top-ranked false positive."""
    grid = next((volume.grid for volume in _labelled(labels)), Grid((1, 1, 1), (1.0, 1.0, 1.0)))
    empty = Volume(np.zeros(grid.shape_zyx, np.uint8), grid)
    score = score_case(case_id, patient, labels, positive, gland=empty, zones=empty, lesions=empty, detection_map=empty)
    # Failing on a negative must not pass for finding nothing there.
    alarm = Matches(false_positives=(float(np.finfo(np.float32).max),))
    wrong = {name: matches if matches.misses else alarm for name, matches in score.matches.items()}
    unknown = {"outputs": (), "case_score": None, "lesion_count": None, "matches": wrong, "reported": wrong}
    return score.model_copy(update=unknown | {"failure": reason, "simulated": simulated})


def _labelled(labels: Labels) -> list[Volume]:
    return [volume for volume in (labels.gland, labels.zones, labels.lesion, *labels.other_lesions.values()) if volume]


def _outlines(labels: Labels, positive: bool | None) -> dict[str, Volume]:
    """A positive with an empty mask has no outline: it counts for the diagnosis alone."""
    own = {"lesion": labels.lesion} if labels.lesion and (not positive or labels.lesion.array.any()) else {}
    return own | {f"lesion:{name}": outline for name, outline in labels.other_lesions.items()}


def _mask(volume: Volume, value: int | None = None) -> Volume:
    return volume.with_array(volume.array != 0 if value is None else volume.array == value)

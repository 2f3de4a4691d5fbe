"""All that the cohort's tables and index need of one case, and the tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pcaunet.cohort.case import Case
from pcaunet.documents import Document
from pcaunet.inference.model_set import ModelSet
from pcaunet.prediction import Prediction
from pcaunet.reporting.measures import CaseMeasures, LesionMeasures, measure_case
from pcaunet.reporting.quality import Quality, check_quality
from pcaunet.tables import write_table

_CHECKS = ("diffusion_shift_mm", "gland_certainty", "member_agreement")
CASE_COLUMNS = (
    *("case_id", "status", "message", "warnings", "gland_ml", "lesion_count", "case_score", "psa_density"),
    *("psa", "pz_ml", "tz_ml", "threshold", "calibrated", "quality_flags", *_CHECKS),
    *("model", "model_simulated", "scan_simulated", "seen_in_training"),
)
LESION_COLUMNS = ("case_id", *LesionMeasures.model_fields)
_EXACT_COLUMNS = ("score", "case_score", "threshold")
"""Rounding would tie scores that the model keeps apart."""


class CaseSummary(Document):
    case_id: str
    status: Literal["ok", "failed"]
    message: str = ""
    """Why it failed, or the hooks' remarks."""
    warnings: tuple[str, ...] = ()
    """Of the scan, the prediction and quality control."""
    measures: CaseMeasures = CaseMeasures()
    quality: Quality = Quality()
    model: str = ""
    """The models' identities, joined by '+'."""
    model_simulated: bool | None = None
    scan_simulated: bool | None = None
    seen_in_training: bool | None = None


def summarise_case(
    prediction: Prediction, case: Case, models: ModelSet, *, warnings: Sequence[str] = ()
) -> CaseSummary:
    """`warnings` are any that arose after prediction."""
    quality = check_quality(prediction, models.models)
    return CaseSummary(
        case_id=case.case_id,
        status="ok",
        message=" | ".join(prediction.remarks),
        warnings=tuple(dict.fromkeys([*prediction.scan.warnings, *prediction.warnings, *quality.warnings, *warnings])),
        measures=measure_case(prediction, case.psa),
        quality=quality,
        scan_simulated=case.simulated,
        seen_in_training=models.has_seen(prediction.scan),
        model=models.identity,
        model_simulated=models.simulated,
    )


def summarise_failure(case_id: str, message: str, models: ModelSet | None = None) -> CaseSummary:
    identity, simulated = (models.identity, models.simulated) if models else ("", None)
    return CaseSummary(case_id=case_id, status="failed", message=message, model=identity, model_simulated=simulated)


def write_cohort_tables(summaries: Sequence[CaseSummary], output: Path) -> None:
    """cases.csv and lesions.csv, in the order given."""
    write_table(output / "cases.csv", map(_case_row, summaries), CASE_COLUMNS)
    lesions = (
        _cells({"case_id": summary.case_id, **dict(lesion)})
        for summary in summaries
        for lesion in summary.measures.lesions
    )
    write_table(output / "lesions.csv", lesions, LESION_COLUMNS)


def _case_row(summary: CaseSummary) -> dict[str, Any]:
    texts = {"warnings": " | ".join(summary.warnings), "quality_flags": " ".join(summary.quality.flagged)}
    return _cells({**summary.quality.measures, **dict(summary), **dict(summary.measures), **texts})


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """Flags become 0 and 1, which every statistics package reads as numbers."""
    flags = {name: int(value) for name, value in row.items() if isinstance(value, bool)}
    numbers = {name: value for name, value in row.items() if isinstance(value, float) and name not in _EXACT_COLUMNS}
    return {**row, **flags, **{name: float(f"{value:.6g}") for name, value in numbers.items()}}

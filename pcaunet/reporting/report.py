"""report.html: one case on one self-contained page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcaunet.cohort.dicom.study import series_name
from pcaunet.prediction import Prediction
from pcaunet.reporting.pages import write_page
from pcaunet.reporting.pictures import COLOURS
from pcaunet.reporting.quality import LIMITS
from pcaunet.reporting.summary import CaseSummary
from pcaunet.reporting.viewer import HEAT_GRADIENT, Viewer
from pcaunet.reporting.vocabulary import ADC_UNIT, CHANNEL_TITLES, CLASS_TITLES, MEASURES


def write_report(prediction: Prediction, summary: CaseSummary, path: Path) -> None:
    scan = prediction.scan
    write_page(
        path,
        "report.html",
        summary=summary,
        viewer=Viewer.of(prediction),
        series=[
            (CHANNEL_TITLES[name], _origin(scan.provenance.get(name, {})), image.grid.canonical())
            for name, image in scan.images.items()
        ],
        passed_over=[(_series(record), record["reason"]) for record in scan.provenance.get("passed_over", ())],
        checks=[name for name in MEASURES if name in summary.quality.measures],
        limits=LIMITS,
        colours=COLOURS,
        class_titles=CLASS_TITLES,
        heat_gradient=HEAT_GRADIENT,
        adc_unit=ADC_UNIT,
    )


def _series(record: Mapping[str, Any]) -> str:
    named = "series" in record or "description" in record
    return series_name(record.get("series"), record.get("description", "")) if named else ""


def _origin(record: Mapping[str, Any]) -> str:
    """How a channel was chosen and made, in words."""
    start = record.get("from_adc_and")
    parts = [_series(start or record), record.get("made", "given")]
    if record.get("calculated"):
        parts.append("calculated by the scanner")
    if record.get("b_value") is not None:
        parts.append(f"b = {record['b_value']:g} s/mm²")
    if b_values := record.get("fitted_b_values"):
        parts.append(f"from b = {', '.join(f'{b_value:g}' for b_value in b_values)}")
    if start is not None:
        parts.append(f"from ADC and b = {start.get('b_value', 0):g}")
    return " · ".join(filter(None, parts))

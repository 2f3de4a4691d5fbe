"""index.html: the cohort at a glance, and its cases with the doubtful ones first."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pcaunet.reporting.charts import Histogram
from pcaunet.reporting.pages import write_page
from pcaunet.reporting.quality import TOLERANCES
from pcaunet.reporting.summary import CaseSummary
from pcaunet.reporting.vocabulary import MEASURES

_FLAGGED_SHARE, _FEWEST_FLAGGED = 1 / 3, 2
_FEWEST_FOR_MEDIAN = 10


@dataclass(frozen=True)
class Comparison:
    """One measure of quality control, over the whole cohort."""

    chart: Histogram
    cases: int
    flagged: int

    @property
    def shifted(self) -> bool:
        """Many cases are flagged, or the cohort as a whole has moved by less than would flag one case."""
        if self.flagged >= max(_FLAGGED_SHARE * self.cases, _FEWEST_FLAGGED):
            return True
        training = self.chart.reference
        if training is None or self.cases < _FEWEST_FOR_MEDIAN:
            return False
        low, high = TOLERANCES[self.chart.measure].around(training.p05, training.p95, times=0.25)
        return not low <= self.chart.median <= high


def write_index(summaries: Sequence[CaseSummary], output: Path, path: Path | None = None) -> None:
    """A case is linked where its folder holds a report. `path` is where to write, if not in `output`."""
    done = [summary for summary in summaries if summary.status == "ok"]
    scored = [summary.measures for summary in done if summary.measures.lesion_count is not None]
    write_page(
        path or output / "index.html",
        "index.html",
        rows=[(summary, _link(summary, output)) for summary in sorted(summaries, key=_doubt, reverse=True)],
        done=done,
        failed=[summary for summary in summaries if summary.status == "failed"],
        scored=scored,
        uncalibrated=sorted({measures.threshold or 0.0 for measures in scored if not measures.calibrated}),
        models=sorted({summary.model for summary in summaries if summary.model}),
        comparisons=sorted(compare_cohort(done), key=lambda one: (not one.shifted, -one.flagged)),
    )


def compare_cohort(summaries: Sequence[CaseSummary]) -> Iterator[Comparison]:
    for name in MEASURES:
        if found := [summary.quality for summary in summaries if name in summary.quality.measures]:
            flagged = [quality for quality in found if name in quality.flagged]
            # Of several models, show the training cohort that the scans are unlike.
            training = (flagged or found)[0].training.get(name)
            chart = Histogram.of(name, [quality.measures[name] for quality in found], training)
            yield Comparison(chart, len(found), len(flagged))


def _doubt(summary: CaseSummary) -> tuple[bool, int, float]:
    return summary.status == "failed", len(summary.warnings), summary.measures.case_score or 0.0


def _link(summary: CaseSummary, output: Path) -> str | None:
    if summary.status == "ok" and (output / summary.case_id / "report.html").exists():
        return f"./{quote(os.fsencode(summary.case_id))}/report.html"
    return None

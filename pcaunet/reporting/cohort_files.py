"""The cohort's tables and index, made from the case.json files alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pcaunet.cohort.case import Case
from pcaunet.inference.record import CaseRecord
from pcaunet.inference.results import Results
from pcaunet.reporting.summary import CaseSummary, summarise_failure, write_cohort_tables
from pcaunet.tables import write_table

_UNFINISHED = "unfinished.csv"
_OUT_OF_DATE = "the files in its folder are out of date or damaged. Run the command again."


@dataclass(frozen=True)
class Standing:
    summaries: dict[str, CaseSummary]
    """In the cohort's order. A case whose folder is out of date counts as failed."""
    unfinished: tuple[str, ...]
    """The cases that have no current record."""

    def summary(self, case_id: str) -> CaseSummary:
        return self.summaries.get(case_id) or summarise_failure(case_id, _OUT_OF_DATE)


@dataclass
class CohortFiles:
    results: Results
    cases: Sequence[Case]
    with_index: bool
    failures: dict[str, CaseRecord] = field(default_factory=dict)
    """Of this run: not every failure can be recorded in its case's folder."""

    def check_room(self) -> None:
        self.results.check_room(["cases.csv", "lesions.csv", _UNFINISHED, *["index.html"] * self.with_index])

    @property
    def exist(self) -> bool:
        return (self.results.path / "cases.csv").exists()

    def read(self) -> Standing:
        recorded = [case for case in self.cases if self.results.has_record(case)]
        records = {state.case.case_id: state.record for state in self.results.states(recorded)} | self.failures
        summaries = {
            case.case_id: _summary(case.case_id, records[case.case_id])
            for case in self.cases
            if case.case_id in records
        }
        return Standing(summaries, tuple(case.case_id for case in self.cases if not records.get(case.case_id)))

    def write(self) -> Standing:
        with self.results.writing_tables() as folder:
            standing = self.read()
            summaries = list(standing.summaries.values())
            write_cohort_tables(summaries, folder)
            if standing.unfinished:
                write_table(folder / _UNFINISHED, [{"case_id": name} for name in standing.unfinished], ["case_id"])
            if self.with_index:
                from pcaunet.reporting.index import write_index

                write_index(summaries, self.results.path, folder / "index.html")
        return standing


def _summary(case_id: str, record: CaseRecord | None) -> CaseSummary:
    if record is None:
        return summarise_failure(case_id, _OUT_OF_DATE)
    return CaseSummary.parse(record.summary, f"the record of case {case_id}")

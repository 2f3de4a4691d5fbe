"""pcaunet_predict."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from pcaunet.cohort.case import Case, ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.errors import PcaunetError
from pcaunet.inference.batch import Batch
from pcaunet.inference.model_set import ModelLike, ModelSet
from pcaunet.inference.record import CaseRecord
from pcaunet.inference.results import CaseState, Results, check_apart
from pcaunet.inference.shards import Shard, leaving_together
from pcaunet.reporting.case_files import CaseFiles
from pcaunet.reporting.summary import CaseSummary, summarise_failure, write_cohort_tables
from pcaunet.tables import write_table

if TYPE_CHECKING:
    from pcaunet.inference.hooks import Hook
    from pcaunet.inference.predictor import Predictor

log = logging.getLogger(__name__)
_UNFINISHED = "unfinished.csv"
_OUT_OF_DATE = "the files in its folder are out of date or damaged. Run the command again."


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """Of the cases of this call's shard."""

    output: Path
    cases: tuple[CaseSummary, ...]
    skipped: tuple[str, ...]
    """Those whose results were current already."""
    unfinished: tuple[str, ...]
    """Those that other shards have yet to do."""

    @property
    def failures(self) -> dict[str, str]:
        """The message of each case that failed."""
        return {case.case_id: case.message for case in self.cases if case.status == "failed"}


def predict_cohort(
    cohort: Path | str,
    output: Path | str,
    models: ModelLike | Sequence[ModelLike] = (),
    *,
    hooks: Sequence["Hook"] = (),
    gradcam: bool = False,
    dicom: Sequence[str] | str = (),
    masks_only: bool = False,
    shard: str | tuple[int, int] | None = None,
    device: str = "auto",
    options: ReadOptions | None = None,
) -> Predicted:
    """Predicts every case whose result in `output` is not current, and writes the cohort's tables.

    A case that fails is listed in the result. PcaunetError is raised only where no case could succeed.
    `gradcam` adds the hook GradCAM(). `dicom` takes "seg" and "rtstruct". `shard` is "2/8" or (2, 8).
    """
    output, part, model_set = Path(output).expanduser(), Shard.parse(shard).for_this_rank(), ModelSet(models)
    hooks = [*hooks, *_default_heat_map(gradcam)]
    writer = CaseFiles.choose(model_set.models, masks_only, dicom)
    cases = find_cases(Path(cohort), options or ReadOptions())
    check_apart(Path(cohort), cases, output)
    writer.check(cases)
    for hook in hooks:
        if check := getattr(hook, "check", None):
            check([model.plan for model in model_set.models])

    def make_predictor() -> "Predictor":
        from pcaunet.inference.predictor import Predictor

        return Predictor(model_set.models, hooks, device)

    results = Results(output, model_set.identity, [list(map(repr, hooks)), masks_only, writer.dicom], part)
    with leaving_together(), results.opened():
        results.check_room(["cases.csv", "lesions.csv", _UNFINISHED, *["index.html"] * (not masks_only)])
        tables = _Tables(results, cases, model_set, with_index=not masks_only)
        due = tables.find_due(part.of(cases))
        skipped = tuple(tables.summaries)
        try:
            if any(state.record is None for state in due) and (output / "cases.csv").exists():
                tables.write()  # Or a run that is killed would leave the old numbers standing.
            with closing(Batch(model_set, make_predictor, writer, results).run(due)) as records:
                for record in tqdm(records, "predicting", len(due), leave=False, unit="case", disable=None):
                    tables.add(record)
        except BaseException:
            with suppress(OSError, PcaunetError):
                if len(tables.summaries) > len(skipped):
                    tables.write()
            raise
        unfinished = tables.write()
        own = tuple(tables.summaries[case.case_id] for case in part.of(cases))
        predicted = Predicted(output=output, cases=own, skipped=skipped, unfinished=unfinished)
        _announce(predicted, model_set, results.strays(cases))
    return predicted


def _default_heat_map(wanted: bool) -> list["Hook"]:
    if not wanted:
        return []
    from pcaunet.inference.gradcam import GradCAM

    return [GradCAM()]


class _Tables:
    """The cohort's tables and index, from this run's cases and the case.json files of the others."""

    def __init__(self, results: Results, cases: Sequence[Case], models: ModelSet, with_index: bool) -> None:
        self.results, self.cases, self.models, self.with_index = results, cases, models, with_index
        self.summaries: dict[str, CaseSummary] = {}

    def add(self, record: CaseRecord) -> None:
        self.summaries[record.case_id] = CaseSummary.parse(record.summary, f"the record of case {record.case_id}")

    def find_due(self, cases: Sequence[Case]) -> list[CaseState]:
        """Takes in the cases that are current, and returns the others."""
        due = []
        for state in self.results.states(cases):
            if state.record and state.record.status == "ok":
                self.add(state.record)
            else:
                due.append(state)
        return due

    def write(self) -> tuple[str, ...]:
        """Returns the cases that have no current result yet."""
        with self.results.writing_tables() as folder:
            found, stale = dict(self.summaries), {}
            others = [case for case in self.cases if case.case_id not in found and self.results.has_record(case)]
            for state in self.results.states(others):
                case_id = state.case.case_id
                if state.record:
                    found[case_id] = CaseSummary.parse(state.record.summary, f"the record of case {case_id}")
                else:
                    stale[case_id] = summarise_failure(case_id, _OUT_OF_DATE, self.models.models)
            listed = found | stale
            summaries = [listed[case.case_id] for case in self.cases if case.case_id in listed]
            write_cohort_tables(summaries, folder)
            if unfinished := tuple(case.case_id for case in self.cases if case.case_id not in found):
                write_table(folder / _UNFINISHED, [{"case_id": case_id} for case_id in unfinished], ["case_id"])
            if self.with_index:
                from pcaunet.reporting.index import write_index

                write_index(summaries, self.results.path, folder / "index.html")
        return unfinished


def _announce(predicted: Predicted, models: ModelSet, strays: Sequence[str]) -> None:
    done = [case for case in predicted.cases if case.status == "ok"]
    if models.simulated:
        log.warning("The model was trained on SIMULATED scans. Its results say nothing about a patient.")
    elif simulated := sum(bool(case.scan_simulated) for case in done):
        log.warning("%d of the scans are SIMULATED.", simulated)
    if any(case.measures.calibrated is False for case in done):
        log.warning("The lesion scores are uncalibrated: they rank lesions, and are not probabilities.")
    if seen := sum(bool(case.seen_in_training) for case in done):
        log.warning("The model was trained on %d of these scans, so its results on them flatter it.", seen)
    if strays:
        log.warning(
            "%d folders, such as %s, are of another cohort: kept, but not in the tables.", len(strays), strays[0]
        )
    log.info(
        "%d of %d cases are done (%d were already), %d of them with warnings; %d failed. See %s.",
        len(done),
        len(predicted.cases),
        len(predicted.skipped),
        sum(bool(case.warnings) for case in done),
        len(predicted.failures),
        predicted.output / "cases.csv",
    )
    if predicted.unfinished:
        log.info("Other shards have %d cases left. The last to end completes the tables.", len(predicted.unfinished))

"""pcaunet_predict."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from pcaunet.cohort.case import Case, ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.errors import PcaunetError
from pcaunet.inference.batch import Batch
from pcaunet.inference.model_set import ModelLike, ModelSet
from pcaunet.inference.results import Results, check_apart
from pcaunet.inference.shards import Shard, meeting_point
from pcaunet.reporting.case_files import CaseFiles
from pcaunet.reporting.cohort_files import CohortFiles
from pcaunet.reporting.summary import CaseSummary

if TYPE_CHECKING:
    from pcaunet.inference.hooks import Hook
    from pcaunet.inference.predictor import Predictor

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Predicted:
    """Of the cases of this call's shard."""

    output: Path
    cases: tuple[CaseSummary, ...]
    skipped: tuple[str, ...]
    """Those whose results were current already. Under torchrun, of this rank only."""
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

    With no `models`, the bundled anatomy model outlines gland and zones.
    A case that fails is listed in the result. PcaunetError is raised only where no case could succeed.
    `gradcam` adds the hook GradCAM(). `dicom` takes "seg" and "rtstruct". `shard` is "2/8" or (2, 8).
    """
    output, part, model_set = Path(output).expanduser(), Shard.parse(shard), ModelSet(models)
    own = part.for_this_rank()
    hooks = [*hooks, *_default_heat_map(gradcam)]
    writer = CaseFiles.choose(model_set, masks_only, dicom)
    cases = find_cases(Path(cohort), options or ReadOptions())
    check_apart(Path(cohort), cases, output)
    writer.check(cases)
    for hook in hooks:
        if check := getattr(hook, "check", None):
            check([model.plan for model in model_set.models])

    @cache
    def make_predictor() -> "Predictor":
        from pcaunet.inference.predictor import Predictor

        return Predictor(model_set.models, hooks, device)

    results = Results(output, model_set.identity, [list(map(repr, hooks)), masks_only, writer.dicom], own)
    tables = CohortFiles(results, cases, with_index=not masks_only)
    with meeting_point() as meet, results.opened():
        tables.check_room()
        skipped = _run(Batch(model_set, make_predictor, writer, results), own.of(cases), tables)
        standing = tables.write()
        if own != part:
            meet()
            standing = tables.read()
        summaries = tuple(standing.summary(case.case_id) for case in part.of(cases))
        predicted = Predicted(output=output, cases=summaries, skipped=skipped, unfinished=standing.unfinished)
        if own.index == part.index:
            _announce(predicted, model_set, results.strays(cases))
            if not writer.dicom and any(case.dicom for case in cases):
                log.info("For DICOM objects, which carry the patient's identity, add --dicom seg rtstruct.")
    return predicted


def _run(batch: Batch, cases: Sequence[Case], tables: CohortFiles) -> tuple[str, ...]:
    """Returns the cases that were current already."""
    due, skipped = [], []
    for state in batch.results.states(cases):
        if state.record and state.record.status == "ok":
            skipped.append(state.case.case_id)
        else:
            due.append(state)
    if tables.exist and any(state.record is None for state in due):
        batch.predictor()  # A damaged model or an unknown device must leave the tables alone.
        tables.write()  # Or a run that is killed would leave the old numbers standing.
    try:
        with closing(batch.run(due)) as records:
            for record in tqdm(records, "predicting", len(due), leave=False, unit="case", disable=None):
                if record.status == "failed":
                    tables.failures[record.case_id] = record
    except BaseException:
        with suppress(OSError, PcaunetError):
            tables.write()
        raise
    return tuple(skipped)


def _default_heat_map(wanted: bool) -> list["Hook"]:
    if not wanted:
        return []
    from pcaunet.inference.gradcam import GradCAM

    return [GradCAM()]


def _announce(predicted: Predicted, models: ModelSet, strays: Sequence[str]) -> None:
    done = [case for case in predicted.cases if case.status == "ok"]
    if "lesion" not in models.classes:
        log.info("Lesions were not looked for. That needs a model trained on your own cohort: pass it with -m.")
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
    if predicted.skipped:
        log.info("%d cases were current already, and were skipped.", len(predicted.skipped))
    log.info(
        "%d of %d cases are done, %d of them with warnings; %d failed. See %s.",
        len(done),
        len(predicted.cases),
        sum(bool(case.warnings) for case in done),
        len(predicted.failures),
        predicted.output / "cases.csv",
    )
    if predicted.unfinished:
        log.info("Other shards have %d cases left. The last to end completes the tables.", len(predicted.unfinished))

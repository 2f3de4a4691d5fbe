"""Predicting many cases: threads read ahead and write behind while the networks run."""

import errno
import logging
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from pcaunet.cohort.case import IMAGE_SUFFIX, Case
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.inference.model_set import ModelSet
from pcaunet.inference.record import RECORD, CaseRecord
from pcaunet.inference.results import CaseState, Results
from pcaunet.machine import usable_cpus
from pcaunet.parallel import in_threads
from pcaunet.prediction import Prediction
from pcaunet.scan import Scan

if TYPE_CHECKING:
    from pcaunet.inference.predictor import Predictor

log = logging.getLogger(__name__)
_NO_CASE_COULD_BE_WRITTEN = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_MOST_THREADS = 6


class CaseWriter(Protocol):
    """Both give the summary for case.json."""

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]: ...

    def describe_failure(self, case: Case, message: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Failure:
    message: str


@dataclass
class Batch:
    models: ModelSet
    predictor: Callable[[], "Predictor"]
    """Cached. It is called only for a scan that was read, so a run with nothing to predict never imports torch."""
    writer: CaseWriter
    results: Results

    def run(self, states: Sequence[CaseState]) -> Generator[CaseRecord, None, None]:
        """In order. Only a few cases are in memory at a time."""
        threads = min(usable_cpus(), _MOST_THREADS)
        scans = cast(Generator[Scan | Failure, None, None], in_threads(self._read, states, threads=threads))
        # The DICOM libraries' warnings quote patients' names. Threads share one filter, so it is set around them all.
        with warnings.catch_warnings(action="ignore", category=UserWarning), closing(scans):
            outcomes = ((state, self._predict(state.case, scan)) for state, scan in zip(states, scans, strict=True))
            yield from in_threads(lambda outcome: self._write(*outcome), outcomes, threads=threads)

    def _read(self, state: CaseState) -> Scan | Failure:
        try:
            return self.models.load(state.case)
        except Exception as error:
            return _failure(state.case, error)

    def _predict(self, case: Case, scan: Scan | Failure) -> Prediction | Failure:
        if isinstance(scan, Failure):
            return scan
        predictor = self.predictor()
        try:
            return predictor.predict(scan)
        except Exception as error:
            return _failure(case, error)

    def _write(self, state: CaseState, outcome: Prediction | Failure) -> CaseRecord:
        if isinstance(outcome, Failure):
            return self._write_failure(state, outcome)
        try:
            with self.results.writing_case(state) as folder:
                record = self._record(
                    state,
                    status="ok",
                    seen_in_training=self.models.has_seen(outcome.scan),
                    provenance=outcome.scan.provenance,
                    notes=outcome.notes,
                    summary=self.writer.write(state.case, outcome, folder),
                )
                record.save(folder / RECORD)
        except Exception as error:
            return self._write_failure(state, _failure(state.case, error))
        return record

    def _write_failure(self, state: CaseState, failure: Failure) -> CaseRecord:
        """This takes the case's earlier result away."""
        summary = self.writer.describe_failure(state.case, failure.message)
        record = self._record(state, status="failed", message=failure.message, summary=summary)
        try:
            if not self.results.is_foreign(state.case):
                with self.results.writing_case(state) as folder:
                    record.save(folder / RECORD)
        except (OSError, CaseError) as error:  # The tables will still say that it failed.
            _stop_if_general(error)
        return record

    def _record(self, state: CaseState, **fields: Any) -> CaseRecord:
        simulated = self.models.simulated or state.case.simulated
        return CaseRecord(case_id=state.case.case_id, simulated=simulated, hashes=state.recipe, **fields)


def _stop_if_general(error: Exception) -> None:
    if isinstance(error, PcaunetError) and not isinstance(error, CaseError):
        raise error
    if isinstance(error, OSError) and error.errno in _NO_CASE_COULD_BE_WRITTEN:
        raise PcaunetError(
            f"the results cannot be written: {error.strerror}. "
            "Finished cases are kept; make room and run the command again."
        ) from error


def _failure(case: Case, error: Exception) -> Failure:
    """The terminal gets all. What is stored travels with the results, so it holds no folder's or DICOM file's name."""
    _stop_if_general(error)
    if isinstance(error, CaseError):
        log.error("%s", error.describe(case.case_id))
        named = error.file and not case.dicom and (IMAGE_SUFFIX.search(error.file.name) or error.file.suffix == ".bval")
        return Failure(
            str(CaseError(error.cause, error.remedy, Path(error.file.name) if named and error.file else None))
        )
    if isinstance(error, OSError) and error.strerror:
        message = f"a file cannot be read or written: {error.strerror}. Mend that, and run the command again."
    elif isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        message = "the memory ran out. Free some, or predict on another device."
    else:
        message = f"an unexpected {type(error).__name__} occurred. Please report it as a fault of pcaunet."
    log.error("case %s: %s (%s)", case.case_id, message, error)
    log.debug("case %s", case.case_id, exc_info=error)
    return Failure(message)

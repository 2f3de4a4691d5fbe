"""Predicting many cases: each thread takes one from its files to its results."""

import errno
import logging
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pcaunet.cohort.case import Case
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
_MOST_LANES = 6


class CaseWriter(Protocol):
    """Both give the summary for case.json."""

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]: ...

    def describe_failure(self, case: Case, message: str) -> dict[str, Any]: ...


@dataclass
class Batch:
    models: ModelSet
    predictor: Callable[[], "Predictor"]
    """Cached. It is called only for a scan that was read, so a run with nothing to predict never imports torch."""
    writer: CaseWriter
    results: Results

    def run(self, states: Sequence[CaseState]) -> Generator[CaseRecord, None, None]:
        """In order. Only a few cases are in memory at a time."""
        lanes = min(usable_cpus(), _MOST_LANES, len(states))
        # The DICOM libraries' warnings quote patients' names. Threads share one filter, so it is set around them all.
        with warnings.catch_warnings(action="ignore", category=UserWarning), ExitStack() as held:
            starting = threading.Lock()

            @cache
            def start() -> Callable[[Scan], Prediction]:
                return held.enter_context(self.predictor().shared(lanes))

            def do_case(state: CaseState) -> CaseRecord:
                try:
                    scan = self.models.load(state.case)
                except Exception as error:
                    return self._write_failure(state, _failure(state.case, error))
                with starting:
                    predict = start()
                try:
                    prediction = predict(scan)
                except Exception as error:
                    return self._write_failure(state, _failure(state.case, error))
                return self._write(state, prediction)

            # The extra thread reads or writes while every lane predicts.
            yield from in_threads(do_case, states, threads=lanes + 1)

    def _write(self, state: CaseState, prediction: Prediction) -> CaseRecord:
        try:
            with self.results.writing_case(state) as folder:
                record = self._record(
                    state,
                    status="ok",
                    seen_in_training=self.models.has_seen(prediction.scan),
                    provenance=prediction.scan.provenance,
                    notes=prediction.notes,
                    summary=self.writer.write(state.case, prediction, folder),
                )
                record.save(folder / RECORD)
        except Exception as error:
            return self._write_failure(state, _failure(state.case, error))
        return record

    def _write_failure(self, state: CaseState, message: str) -> CaseRecord:
        """This takes the case's earlier result away."""
        summary = self.writer.describe_failure(state.case, message)
        record = self._record(state, status="failed", message=message, summary=summary)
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


def _failure(case: Case, error: Exception) -> str:
    """Tells the terminal all, and returns what may be stored."""
    _stop_if_general(error)
    if isinstance(error, CaseError):
        log.error("%s", error.describe(case.case_id))
        return case.stored_message(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"a file cannot be read or written: {error.strerror}. Mend that, and run the command again."
    elif isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
        message = "the memory ran out. Free some, or predict on another device."
    else:
        message = f"an unexpected {type(error).__name__} occurred. Please report it as a fault of pcaunet."
    log.error("case %s: %s (%s)", case.case_id, message, error)
    log.debug("case %s", case.case_id, exc_info=error)
    return message

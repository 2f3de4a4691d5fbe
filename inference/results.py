"""The output folder of a prediction, which any number of shards may share."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pcaunet import __version__
from pcaunet.cohort.case import Case
from pcaunet.errors import PcaunetError
from pcaunet.files import content_hash, exclusive, file_hash
from pcaunet.inference.ledger import LEDGER, OwnedFolder
from pcaunet.inference.record import RECORD, CaseRecord, Recipe, inputs_hash
from pcaunet.inference.shards import Shard
from pcaunet.parallel import in_threads

_WORK = ".pcaunet"
_TABLES_LEDGER = f"{_WORK}/tables.json"


@dataclass(frozen=True)
class CaseState:
    case: Case
    recipe: Recipe
    stamps: Mapping[str, str]
    """Of the inputs, taken before they are read: one that changes during the run is noticed by the next."""
    record: CaseRecord | None
    """What is in the case's folder, if that is whole and was made by this recipe."""


class Results:
    def __init__(self, path: Path, model_identity: str, settings: object, shard: Shard) -> None:
        self.path, self._shard = path, shard
        self._made_by = {"model": model_identity, "settings": content_hash(settings), "package_version": __version__}
        self._scratch = path / _WORK / f"partial-{shard.name}"

    @contextmanager
    def opened(self) -> Iterator[None]:
        with exclusive(self.path / _WORK, self._shard.name):
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir(exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def states(self, cases: Sequence[Case]) -> Iterator[CaseState]:
        return in_threads(self._state, cases, "checking")

    def _state(self, case: Case) -> CaseState:
        folder = OwnedFolder(self.path / case.case_id)
        recipe = Recipe(inputs=inputs_hash(case, folder.hashes), **self._made_by)
        stamps, record = dict(folder.hashes.used), None
        with suppress(OSError, PcaunetError):
            found = CaseRecord.load(folder.path / RECORD)
            if found.hashes == recipe and found.case_id == case.case_id and folder.is_whole:
                record = found
                folder.remember_hashes(self._lock("cases"))
        return CaseState(case, recipe, stamps, record)

    def has_record(self, case: Case) -> bool:
        return (self.path / case.case_id / RECORD).is_file()

    def is_foreign(self, case: Case) -> bool:
        """Whether the case's folder holds files, and none of ours."""
        folder = self.path / case.case_id
        return not (folder / LEDGER).exists() and any(folder.glob("[!.]*"))

    def strays(self, cases: Sequence[Case]) -> list[str]:
        """The folders of results that belong to none of the cases."""
        found = {path.parent.name for path in self.path.glob(f"*/{RECORD}")}
        return sorted(found - {case.case_id for case in cases})

    @contextmanager
    def writing_case(self, state: CaseState) -> Iterator[Path]:
        """Yields an empty folder, whose files then take the place of the case's."""
        with self._staging() as staging:
            yield staging
            staged = _hashed(staging)
            with self._lock("cases"):
                OwnedFolder(self.path / state.case.case_id).replace(staged, state.stamps)

    @contextmanager
    def writing_tables(self) -> Iterator[Path]:
        """One shard at a time, so that the last to end sees the work of all."""
        with self._lock("tables"), self._staging() as staging:
            yield staging
            OwnedFolder(self.path, _TABLES_LEDGER).replace(_hashed(staging), {})

    def check_room(self, names: Sequence[str]) -> None:
        with self._lock("tables"):
            OwnedFolder(self.path, _TABLES_LEDGER).check_room(names)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    def _lock(self, name: str) -> AbstractContextManager[None]:
        return exclusive(self.path / _WORK, name, wait=True)


def _hashed(folder: Path) -> dict[Path, str]:
    return {path: file_hash(path) for path in sorted(folder.iterdir(), key=lambda path: (path.name == RECORD, path))}


def check_apart(cohort: Path, cases: Sequence[Case], output: Path) -> None:
    """Results among the scans would be taken for labels, or hide scans, the next time that the cohort is listed."""
    cohort, resolved = cohort.expanduser().resolve(), output.resolve()
    if output.exists() and not output.is_dir():
        raise PcaunetError(f"{output} is a file. Give a folder for the results.")
    case_ids = {case.case_id for case in cases}
    for parent in {path.parent for case in cases for path in (*case.image_files(), *case.label_files())} | {cohort}:
        if (folder := parent.resolve()).is_relative_to(resolved):
            first = folder.relative_to(resolved).parts[:1]
            if resolved.is_relative_to(cohort) or case_ids.intersection(first):
                raise PcaunetError(
                    f"the results would lie among the cohort's own files in {parent}. "
                    f"Give them a folder of their own, such as -o {output / 'predictions'}."
                )

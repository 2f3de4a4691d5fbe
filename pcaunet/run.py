"""A run's folder, and its folds."""

import logging
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from pcaunet.cohort.case import Case, CaseList
from pcaunet.documents import Document
from pcaunet.errors import PcaunetError
from pcaunet.files import claim, write_bytes
from pcaunet.fingerprint import Fingerprint
from pcaunet.plan import Plan

log = logging.getLogger(__name__)
_NAMES = ("plan.json", "plan.html", "fingerprint.json", "splits.json", "cases.json")
_FOLDERS = ("cache", "training", "validation", "model", "tuning")


class Fold(Document):
    train: tuple[str, ...]
    validation: tuple[str, ...]


class Splits(Document):
    format_version: Literal[1] = 1
    folds: tuple[Fold, ...]


@dataclass(frozen=True)
class Run:
    folder: Path
    base: Path | None = None
    """A variant has its own plan and model, and takes cases, folds and cache from the run in this folder."""

    @classmethod
    def open(cls, folder: "Run | Path | str") -> "Run":
        run = folder if isinstance(folder, Run) else cls(Path(folder))
        for path in (run.plan_path, run.fingerprint_path, run.splits_path, run.cases_path):
            if not path.is_file():
                raise PcaunetError(f"{path} is missing. Run pcaunet_plan -i COHORT -o {run.shared} first.")
        return run

    def claim(self) -> None:
        # A copy may have lost the hidden marker.
        if not CaseList.load_if_whole(self.cases_path):
            claim(self.folder, (*_NAMES, *_FOLDERS), ".pcaunet-run")

    def cases(self) -> dict[str, Case]:
        return {case.case_id: case for case in CaseList.load(self.cases_path).cases}

    def replace(self, path: Path, document: Document) -> None:
        """The file that was there may hold a user's edits, so it is kept."""
        if path.exists() and path.read_bytes() != document.to_json().encode():
            kept = self.next_free(f"{path.stem}-{{}}.json")
            write_bytes(kept, path.read_bytes())
            log.warning("%s has changed. The earlier one is kept as %s.", path.name, kept)
            if self.model.exists():
                log.warning("%s is untouched, and still follows the earlier one.", self.model)
        document.save(path)

    def variant(self, folder: Path, plan: Plan) -> "Run":
        variant = Run(folder, self.shared)
        plan.save(variant.plan_path)
        return variant

    @property
    def shared(self) -> Path:
        return self.base or self.folder

    @property
    def plan_path(self) -> Path:
        return self.folder / "plan.json"

    @property
    def fingerprint_path(self) -> Path:
        return self.shared / "fingerprint.json"

    @property
    def splits_path(self) -> Path:
        return self.shared / "splits.json"

    @property
    def cases_path(self) -> Path:
        return self.shared / "cases.json"

    @property
    def cache(self) -> Path:
        return self.shared / "cache"

    @property
    def cases_cache(self) -> Path:
        return self.cache / "cases"

    @property
    def training(self) -> Path:
        return self.folder / "training"

    @property
    def validation(self) -> Path:
        return self.folder / "validation"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def next_free(self, pattern: str) -> Path:
        """A numbered place under replaced/, for what must make way but not be lost."""
        paths = (self.folder / "replaced" / pattern.format(number) for number in count(1))
        return next(path for path in paths if not path.exists())

    def plan(self) -> Plan:
        return Plan.load(self.plan_path)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.load(self.fingerprint_path)

    def splits(self) -> Splits:
        return Splits.load(self.splits_path)

"""Which files of a folder are ours, and whether they are still as we wrote them."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

from pydantic import Field

from pcaunet.documents import Document
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.files import content_hash, file_hash

log = logging.getLogger(__name__)
LEDGER = ".pcaunet.json"


class Hashes:
    """The hashes of files' contents. A file is read again only if its size or times have changed."""

    def __init__(self, known: Mapping[str, str]) -> None:
        self._known = dict(known)
        self.used: dict[str, str] = {}

    def of(self, path: Path) -> str | None:
        """None for a file that cannot be read."""
        try:
            stamp = _stamp(path)
            self.used[stamp] = self.used.get(stamp) or self._known.get(stamp) or file_hash(path)
        except (OSError, ValueError):
            return None
        return self.used[stamp]


def _stamp(path: Path) -> str:
    """A hash, because a path can hold a patient's name."""
    stat = path.stat()
    return content_hash([path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])


class Ledger(Document):
    files: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Each of our files with its hash; while it is being replaced, with the old and the new."""
    stamps: dict[str, str] = Field(default_factory=dict)
    """What `Hashes` knew."""


class OwnedFolder:
    """A folder that we share with the user, as it was when this object was made."""

    def __init__(self, path: Path, ledger: str = LEDGER) -> None:
        self.path, self._ledger_path = path, path / ledger
        try:
            self._ledger = Ledger.load(self._ledger_path)
        except (OSError, PcaunetError):
            self._ledger = Ledger()
        self.hashes = Hashes(self._ledger.stamps)

    @property
    def is_whole(self) -> bool:
        return bool(self._ledger.files) and all(map(self._is_as_written, self._ledger.files))

    def remember_hashes(self, lock: AbstractContextManager[object]) -> None:
        """So that a file that was touched or copied is read once, and not on every run."""
        if not self.hashes.used.items() <= self._ledger.stamps.items():
            with lock:
                if Ledger.load(self._ledger_path) == self._ledger:
                    Ledger(files=self._ledger.files, stamps=self.hashes.used).save(self._ledger_path)

    def check_room(self, names: Iterable[str]) -> None:
        """Where the ledger is there but damaged, whose a file is cannot be told: `replace` then keeps it."""
        if self._ledger.files or not self._ledger_path.exists():
            for name in set(names) - self._ledger.files.keys():
                if (path := self.path / name).exists() or path.is_symlink():
                    raise CaseError(
                        "a file that pcaunet did not write is in the way", "Move it, or write to another folder.", path
                    )

    def replace(self, staged: Mapping[Path, str], stamps: Mapping[str, str]) -> None:
        """Takes all our files out, the last written first, and then moves the staged ones in, in order.

        So old and new never mix, and the last file vouches for the others. `staged` gives each file's hash.
        """
        old, new = self._ledger.files, {path.name: (digest,) for path, digest in staged.items()}
        self.check_room(new)
        both = {name: (*old.get(name, ()), *new.get(name, ())) for name in old | new}
        Ledger(files=both).save(self._ledger_path)
        for name in dict.fromkeys([*reversed(old), *reversed(new)]):
            self._take_out(name, both[name])
        for leftover in self._ledger_path.parent.glob(f".partial-*-{self._ledger_path.name}"):
            leftover.unlink()
        written = {_stamp(path.replace(self.path / path.name)): digest for path, digest in staged.items()}
        Ledger(files=new, stamps={**stamps, **written}).save(self._ledger_path)

    def _is_as_written(self, name: str) -> bool:
        return self.hashes.of(self.path / name) in self._ledger.files[name]

    def _take_out(self, name: str, ours: tuple[str, ...]) -> None:
        path = self.path / Path(name).name
        if self.hashes.of(path) in ours:
            path.unlink()
        elif path.exists():
            # Damage cannot be told from a contour that somebody corrected.
            places = (self.path / "replaced" / f"{number}-{path.name}" for number in count(1))
            kept = next(place for place in places if not place.exists())
            kept.parent.mkdir(exist_ok=True)
            path.rename(kept)
            log.warning("%s was changed after it was written. It is kept as %s.", path, kept)

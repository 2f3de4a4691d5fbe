"""Writing files so that a crash never leaves half of one, and telling when files have changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pcaunet.errors import PcaunetError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` only once it is whole. It keeps the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """What a killed process left. Call it under the folder's lock."""
    for path in folder.glob(".partial-*"):
        path.unlink()


def claim(folder: Path, names: Iterable[str], marker: str) -> None:
    """Marks a folder as ours, unless the names that we would write there are somebody else's."""
    if not (folder / marker).exists():
        if taken := [name for name in names if (folder / name).exists()]:
            raise PcaunetError(f"{folder / taken[0]} is in the way, and pcaunet did not write it. Use another folder.")
        write_text(folder / marker, "pcaunet writes in this folder.\n")


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(content: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextmanager
def exclusive(folder: Path, name: str = "pcaunet", wait: bool = False) -> Iterator[None]:
    """Keeps a second process out. The system drops the lock when its holder dies, so none goes stale."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{name}.lock", timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except Timeout:
        raise PcaunetError(
            f"another process is working in {folder}. Wait for it to end, or use another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()

"""Sharing a cohort between the jobs of an array, and between the ranks of torchrun."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from pcaunet.errors import PcaunetError

Item = TypeVar("Item")
_LONGEST_WAIT = timedelta(days=30)


@dataclass(frozen=True)
class Shard:
    index: int = 0
    """From 0."""
    count: int = 1

    @classmethod
    def parse(cls, given: str | tuple[int, int] | None) -> "Shard":
        """0/N is N/N, so arrays that count from 0 and from 1 both cover the cohort."""
        text = "1/1" if given is None else given if isinstance(given, str) else "/".join(map(str, given))
        found = re.fullmatch(r"\s*(\d+)\s*/\s*([1-9]\d*)\s*", text)
        if not found or int(found[1]) > int(found[2]):
            raise PcaunetError(f"'{text}' is not a shard. Write I/N with I from 1 to N, such as --shard 2/8.")
        return cls((int(found[1]) - 1) % int(found[2]), int(found[2]))

    def for_this_rank(self) -> "Shard":
        rank, ranks = _torchrun_place()
        return Shard(self.index + self.count * rank, self.count * ranks)

    def of(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.index :: self.count]

    @property
    def name(self) -> str:
        return "whole" if self.count == 1 else f"shard-{self.index + 1}-of-{self.count}"


@contextmanager
def meeting_point() -> Iterator[Callable[[], None]]:
    """Yields a call that waits for all ranks. They leave together too: torchrun kills all once one exits with 1."""
    if _torchrun_place()[1] == 1:
        yield lambda: None
        return
    from torch import distributed

    def meet() -> None:
        try:
            distributed.barrier()
        except RuntimeError:
            raise PcaunetError("another rank has stopped. Finished cases are kept; start the job again.") from None

    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield meet
        meet()
    finally:
        if ours:
            distributed.destroy_process_group()


def _torchrun_place() -> tuple[int, int]:
    """Clusters set RANK for other ends too; only torchrun's counts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

"""The processes that torchrun starts. Without torchrun there is one, and nothing here does anything."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from pcaunet.errors import PcaunetError
from pcaunet.networks.device import choose_device

Result = TypeVar("Result")
# The others wait while the first preprocesses or validates a whole cohort.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        """Only the first writes."""
        return self.rank == 0

    def from_first(self, function: Callable[[], Result]) -> Result:
        """Runs on the first rank. Every rank gets its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [function()]
            except PcaunetError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], PcaunetError):
            raise outcome[0]
        return outcome[0]

    def largest(self, *values: float) -> list[float]:
        """So that all take the same decision from clocks and signals that differ."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise PcaunetError("another rank has stopped. Checkpoints are kept; start the job again to continue.") from None
    finally:
        distributed.destroy_process_group()

"""Getting batches to the network: in this process, or from workers where there are cores to spare."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import torch

from pcaunet.errors import PcaunetError
from pcaunet.machine import allowed_cpus
from pcaunet.training.patches import Batch, Patches

_MOST_WORKERS = 12
_WORKER_DIED = (
    "a process that prepares patches died, perhaps for lack of memory. Checkpoints are kept; run the command again."
)


def worker_count(device: torch.device) -> int:
    # torchrun sets OMP_NUM_THREADS to 1, so that says nothing of the cores that are free.
    cores = allowed_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(cores - 1, _MOST_WORKERS), 0) if device.type == "cuda" else min(torch.get_num_threads() // 4, 4)


@contextmanager
def batches_from(patches: Patches, first_step: int, device: torch.device) -> Iterator[Iterator[Batch]]:
    workers = worker_count(device)
    loader = torch.utils.data.DataLoader(
        patches,
        batch_size=None,
        sampler=count(first_step),
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_the_trainer,
    )
    batches = iter(loader)

    def next_batch() -> Batch:
        try:
            return next(batches)
        except (ConnectionError, EOFError):  # The worker died while it handed this batch over.
            raise PcaunetError(_WORKER_DIED) from None

    try:
        try:
            yield (next_batch() for _ in count())
        finally:
            if workers:
                batches._shutdown_workers()  # type: ignore[attr-defined]
    except RuntimeError as error:
        # torch raises this from a signal handler, so anywhere in a step or in the shutdown.
        if "DataLoader worker" not in str(error) or "Caught" in str(error):
            raise
        raise PcaunetError(_WORKER_DIED) from None


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """A scheduler signals every process of a job, and the trainer needs its workers until it has saved."""
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, signal.SIG_IGN)

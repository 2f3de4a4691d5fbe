"""Getting batches to the network: made on the GPU, by workers where there are cores to spare, or in this process."""

import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count

import torch

from pcaunet.errors import PcaunetError
from pcaunet.training.patches import Batch, Patches

_WORKER_DIED = (
    "a process that prepares patches died, perhaps for lack of memory. Checkpoints are kept; run the command again."
)


def worker_count() -> int:
    return min(torch.get_num_threads() // 4, 4)


def batches_from(patches: Patches, first_step: int) -> AbstractContextManager[Iterator[Batch]]:
    if patches.device.type == "cuda":
        return made_ahead(patches, first_step)
    if workers := worker_count():
        return _from_workers(patches, first_step, workers)
    return nullcontext(map(patches.__getitem__, count(first_step)))


@contextmanager
def made_ahead(patches: Patches, first_step: int) -> Iterator[Iterator[Batch]]:
    """By a thread, on a stream of its own: on the network's, each copy to the GPU would wait for the whole step."""
    stream = torch.cuda.Stream(patches.device) if patches.device.type == "cuda" else None

    def make(step: int) -> Batch:
        with torch.cuda.stream(stream):
            batch = patches[step]
        if stream:
            stream.synchronize()
            for tensor in batch:  # Or its memory could be reused while the network still reads it.
                tensor.record_stream(torch.cuda.default_stream(patches.device))
        return batch

    def batches() -> Iterator[Batch]:
        coming = thread.submit(make, first_step)
        for step in count(first_step + 1):
            batch, coming = coming.result(), thread.submit(make, step)
            yield batch

    with ThreadPoolExecutor(1) as thread:
        yield batches()


@contextmanager
def _from_workers(patches: Patches, first_step: int, workers: int) -> Iterator[Iterator[Batch]]:
    loader = torch.utils.data.DataLoader(
        patches,
        batch_size=None,
        sampler=count(first_step),
        num_workers=workers,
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

"""Getting batches to the network without making it wait."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import torch

from pcaunet.training.patches import Batch, Patches


@contextmanager
def batches_from(patches: Patches, first_step: int) -> Iterator[Iterator[Batch]]:
    """A thread makes each batch during the step before, unless the process may use one core alone."""
    on_gpu, threads = patches.device.type == "cuda", torch.get_num_threads()
    if threads == 1 and not on_gpu:
        yield map(patches.__getitem__, count(first_step))
        return
    # On the network's own stream, each copy to the GPU would wait for the whole step.
    stream = torch.cuda.Stream(patches.device) if on_gpu else None

    def prepare_thread() -> None:
        torch.set_num_threads(1)
        if stream is not None:
            torch.cuda.set_device(patches.device)
            torch.cuda.set_stream(stream)

    def make(step: int) -> Batch:
        batch = patches[step]
        if stream is not None:
            stream.synchronize()
            for tensor in batch:  # Or its memory could be reused while the network still reads it.
                tensor.record_stream(torch.cuda.default_stream(patches.device))
        return batch

    def batches() -> Iterator[Batch]:
        coming = [thread.submit(make, first_step)]
        for step in count(first_step + 1):
            coming.append(thread.submit(make, step))
            yield coming.pop(0).result()

    try:
        with ThreadPoolExecutor(1, initializer=prepare_thread) as thread:
            yield batches()
    finally:
        torch.set_num_threads(threads)  # Threads that start later inherit the last value set anywhere.

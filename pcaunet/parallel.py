"""Running a function over many cases at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from pcaunet.machine import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    description: str | None = None,
    threads: int | None = None,
) -> Iterator[Result]:
    """Results in order. Only a few run ahead of the consumer, so memory stays flat however many items there are."""
    threads = threads or min(usable_cpus(), 8)
    total = len(items) if isinstance(items, Sized) else None
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    bar = tqdm(total=total, desc=description, unit="case", leave=False, disable=None if description else True)
    # The cases already fill the cores; BLAS's own threads would only spin against them.
    with bar, threadpool_limits(1, user_api="blas"):
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
                    bar.update()
            while pending:
                yield pending.popleft().result()
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

"""The training log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class _ToRoot(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:
            logging.root.handle(record)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """The file gets every epoch. The caller's own logging sees no more than it asked for."""
    logger, file = logging.getLogger("pcaunet"), logging.FileHandler(path, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers = [*logger.handlers, file, *[_ToRoot(logger.getEffectiveLevel())] * logger.propagate]
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
        file.close()

"""What every command does around its Python call: messages, signals and exit codes."""

import atexit
import functools
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

from pcaunet.errors import PcaunetError

UNUSABLE, INTERRUPTED = 2, 130


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout)


def command(function: Callable[..., int | None]) -> typer.Typer:
    """A program that runs `function` and exits with what it returns."""

    @functools.wraps(function)
    def run(**arguments: Any) -> None:
        log = logging.getLogger("pcaunet")
        log.handlers = [_AboveProgressBars(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)]
        log.setLevel(logging.INFO)
        # Schedulers stop a job with SIGTERM: unwind as for Ctrl-C, so that checkpoints and tables are written.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Importing torch makes a million lasting objects. Sweeping them, then and at exit, costs over a second.
        gc.set_threshold(100_000, 50, 100)
        atexit.register(gc.freeze)
        try:
            raise typer.Exit(function(**arguments) or 0)
        except PcaunetError as error:
            message, code = f"error: {error}", UNUSABLE
        except OSError as error:
            message, code = f"error: {error}. Finished work is kept; mend this and run the command again.", UNUSABLE
        except KeyboardInterrupt:
            message, code = "stopped. Finished work is kept; run the command again to continue.", INTERRUPTED
        typer.echo(message, err=True)
        raise typer.Exit(code)

    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command(context_settings={"help_option_names": ["-h", "--help"]}, no_args_is_help=True)(run)
    return app

from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli.options import Device
from pcaunet.cli.shell import command


def demo(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    time: Annotated[str, typer.Option(help="How long to train.")] = "2.5m",
    train: Annotated[int, typer.Option(min=5, help="The number of training cases.")] = 48,
    test: Annotated[int, typer.Option(min=1, help="The number of test cases.")] = 12,
    seed: Annotated[int, typer.Option(min=0, help="Of the cohort and of the training.")] = 0,
    device: Device = "auto",
) -> int:
    """Simulate a bi-parametric cohort, then plan, train, predict and evaluate it."""
    from pcaunet.workflows.demo import run_demo

    return int(bool(run_demo(output, time=time, train=train, test=test, seed=seed, device=device).failures))


app = command(demo)

from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from pcaunet.cli.options import Device, Epochs, RunFolder
from pcaunet.cli.shell import command


def train(
    run: RunFolder,
    folds: Annotated[
        list[str] | None,
        typer.Option("--fold", metavar="N ...", help="Folds to train; 'all' is one model on all cases. Default: each."),
    ] = None,
    more_folds: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    time: Annotated[
        str | None, typer.Option(help="Wall-clock budget of the whole training, such as 10m or 8h.")
    ] = None,
    epochs: Epochs = None,
    device: Device = "auto",
    init: Annotated[Path | None, typer.Option(metavar="MODEL", help="Fine-tune from this model's weights.")] = None,
    locator: Annotated[Path | None, typer.Option(metavar="MODEL", help="Take this model's locator as it is.")] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Move training from another plan aside, and start anew.")
    ] = False,
) -> None:
    """Train the locator and the main network from a run's plan. Run it again to continue."""
    started = monotonic()
    from pcaunet.workflows.train import train_model

    train_model(
        run,
        folds=[fold for text in (*(folds or ()), *(more_folds or ())) for fold in text.split(",")],
        time=time,
        epochs=epochs,
        device=device,
        init=init,
        locator=locator,
        restart=restart,
        started=started,
    )


app = command(train)

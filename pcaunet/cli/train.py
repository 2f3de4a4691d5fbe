from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from pcaunet.cli.options import Device, Epochs, Folds, MoreFolds, RunFolder, fold_names
from pcaunet.cli.shell import command


def train(
    run: RunFolder,
    folds: Folds = None,
    more_folds: MoreFolds = None,
    time: Annotated[
        str | None, typer.Option(help="Wall-clock budget of the whole training, such as 10m or 8h.")
    ] = None,
    epochs: Epochs = None,
    device: Device = "auto",
    init: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Fine-tune from this model's weights, or from 'bundled'.")
    ] = None,
    locator: Annotated[Path | None, typer.Option(metavar="MODEL", help="Take this model's locator as it is.")] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Move training from another plan aside, and start anew.")
    ] = False,
) -> None:
    """Train the locator and the main network from a run's plan. Run it again to continue.

    Without --fold, each fold is trained. --fold all trains one model on all cases.
    """
    started = monotonic()
    from pcaunet.workflows.train import train_model

    train_model(
        run,
        folds=fold_names(folds, more_folds),
        time=time,
        epochs=epochs,
        device=device,
        init=init,
        locator=locator,
        restart=restart,
        started=started,
    )


app = command(train)

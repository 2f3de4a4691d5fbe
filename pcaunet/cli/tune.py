from typing import Annotated

import typer

from pcaunet.cli.options import Device, Folds, MoreFolds, RunFolder, fold_names
from pcaunet.cli.shell import command


def tune(
    run: RunFolder,
    time: Annotated[str, typer.Option(help="Wall-clock budget of the whole search.")] = "2h",
    trials: Annotated[int, typer.Option(min=1, help="How many whole trials should fit in that time.")] = 20,
    folds: Folds = None,
    more_folds: MoreFolds = None,
    metric: Annotated[str | None, typer.Option(help="detection (the default with lesions) or dice.")] = None,
    device: Device = "auto",
) -> None:
    """Search for the learning rate, patch size and prior, and write the best into the plan. Run it again to continue.

    Trials are scored on validation folds 0 and 1 unless --fold names others.
    """
    from pcaunet.workflows.tune import tune_plan

    chosen = fold_names(folds, more_folds) or ["0", "1"]
    tune_plan(run, time=time, trials=trials, folds=chosen, metric=metric, device=device)


app = command(tune)

"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Cohort = Annotated[Path, typer.Option("-i", "--input", metavar="COHORT", help="A manifest, or a folder of scans.")]
RunFolder = Annotated[Path, typer.Option("-i", "--input", metavar="RUN", help="The folder that pcaunet_plan wrote.")]
ModelFolder = Annotated[
    Path, typer.Option("-m", "--model", metavar="MODEL", help="A trained model's folder, or 'bundled'.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Preset = Annotated[str, typer.Option(help="default, native, anatomy, gunashekar2022 or saha2020.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Fix a key of the plan, such as budget=gpu. Repeatable."),
]
SkipBadCases = Annotated[bool, typer.Option("--skip-bad-cases", help="Plan without the unusable cases.")]
Folds = Annotated[list[str] | None, typer.Option("--fold", metavar="N ...", help="Which folds to use.")]
MoreFolds = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")]
"""Takes the 1 and 2 of `--fold 0 1 2`."""
Epochs = Annotated[int | None, typer.Option(min=1, help="Epochs for each network, in place of the plan's.")]


def fold_names(folds: list[str] | None, more_folds: list[str] | None) -> list[str]:
    return [fold for text in (*(folds or ()), *(more_folds or ())) for fold in text.split(",")]

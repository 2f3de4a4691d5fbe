"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Cohort = Annotated[Path, typer.Option("-i", "--input", metavar="COHORT", help="A manifest, or a folder of scans.")]
RunFolder = Annotated[Path, typer.Option("-i", "--input", metavar="RUN", help="The folder that pcaunet_plan wrote.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Preset = Annotated[str, typer.Option(help="default, native, gunashekar2022 or saha2020.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Fix a key of the plan, such as budget=gpu. Repeatable."),
]
Epochs = Annotated[int | None, typer.Option(min=1, help="Epochs for each network, in place of the plan's.")]

"""pcaunet_export"""

from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli.options import ModelFolder
from pcaunet.cli.shell import command


def export(
    model: ModelFolder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the networks.")],
) -> None:
    """Write each fold's locator and main network as ONNX, with a description of their inputs and outputs."""
    from pcaunet.workflows.export import export_onnx

    export_onnx(model, output)


app = command(export)

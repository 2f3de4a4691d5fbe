from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli import reading
from pcaunet.cli.options import Cohort, Device, Epochs, Preset, Settings, SkipBadCases
from pcaunet.cli.shell import command


def compare(
    cohort: Cohort,
    test: Annotated[Path, typer.Option("-t", "--test", metavar="COHORT", help="The test cohort: other patients.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write to.")],
    preset: Preset = "saha2020",
    settings: Settings = None,
    networks: Annotated[
        list[str] | None,
        typer.Option("--network", help="unet, seresnet, unetpp or attention. Repeatable; by default all four."),
    ] = None,
    time: Annotated[str | None, typer.Option(help="Wall-clock budget of all the trainings together.")] = None,
    epochs: Epochs = None,
    device: Device = "auto",
    skip_bad_cases: SkipBadCases = False,
    labels_by_index: reading.LabelsByIndex = False,
    labels_by_position: reading.LabelsByPosition = False,
    adc_unit: reading.AdcUnit = None,
    structures: reading.Structures = None,
    series: reading.Series = None,
) -> int:
    """Saha's Table 1: train four networks with four priors each, and score them on a test cohort."""
    from pcaunet.planning.decisions import parse_settings
    from pcaunet.run import Run
    from pcaunet.workflows.comparison import NETWORKS, compare_priors

    results = compare_priors(
        cohort,
        test,
        output,
        preset=preset,
        settings=parse_settings(settings or ()),
        networks=networks or NETWORKS,
        time=time,
        epochs=epochs,
        device=device,
        options=reading.read_options(labels_by_index, labels_by_position, adc_unit, structures, series),
        skip_bad_cases=skip_bad_cases,
    )
    left_out = Run(output / "run").fingerprint().left_out
    return int(bool(left_out) or any(result.failures for result in results.values()))


app = command(compare)

from pathlib import Path
from typing import Annotated

import typer

from pcaunet.cli import reading
from pcaunet.cli.options import Cohort, Preset, Settings, SkipBadCases
from pcaunet.cli.shell import command
from pcaunet.errors import PcaunetError


def plan(
    cohort: Cohort,
    run: Annotated[Path | None, typer.Option("-o", "--output", metavar="RUN", help="The run's folder.")] = None,
    preset: Preset = "default",
    folds: Annotated[int, typer.Option(help="The number of cross-validation folds.")] = 5,
    settings: Settings = None,
    check: Annotated[bool, typer.Option("--check", help="List every problem of every case, and plan nothing.")] = False,
    skip_bad_cases: SkipBadCases = False,
    labels_by_index: reading.LabelsByIndex = False,
    labels_by_position: reading.LabelsByPosition = False,
    adc_unit: reading.AdcUnit = None,
    structures: reading.Structures = None,
    series: reading.Series = None,
) -> int:
    """Fingerprint a cohort, write its plan and folds, and preprocess it."""
    from pcaunet.planning.decisions import parse_settings
    from pcaunet.run import Run
    from pcaunet.workflows.planning import check_cohort, plan_cohort

    options = reading.read_options(labels_by_index, labels_by_position, adc_unit, structures, series)
    chosen = parse_settings(settings or ())
    if check:
        survey = check_cohort(cohort, preset=preset, settings=chosen, options=options)
        for case in survey.measured:
            for warning in case.warnings:
                typer.echo(f"warning: case {case.case_id}: {warning}")
        for problems in survey.problems.values():
            typer.echo("\n".join(problems))
        typer.echo(f"{len(survey.measured)} cases are usable, and {len(survey.problems)} are not.")
        return int(bool(survey.problems))
    if run is None:
        raise PcaunetError("planning needs a folder to write to. Pass -o RUN, or --check to only read the cohort.")
    plan_cohort(
        cohort, run, preset=preset, folds=folds, settings=chosen, options=options, skip_bad_cases=skip_bad_cases
    )
    return int(bool(Run(run).fingerprint().left_out))


app = command(plan)

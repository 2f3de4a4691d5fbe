"""The options that say how to read a cohort, shared by every command that takes one."""

from typing import TYPE_CHECKING, Annotated

import typer

from pcaunet.errors import PcaunetError

if TYPE_CHECKING:
    from pcaunet.cohort.case import ReadOptions

LabelsByIndex = Annotated[
    bool,
    typer.Option("--labels-by-index", help="Lay a mask of the T2W's size on it voxel by voxel, whatever its header."),
]
LabelsByPosition = Annotated[
    bool,
    typer.Option("--labels-by-position", help="Trust the header of a mask that has the T2W's size but lies elsewhere."),
]
AdcUnit = Annotated[
    str | None,
    typer.Option("--adc-unit", metavar="UNIT", help="mm2/s, 1e-3 or 1e-6 (of mm2/s). By default it is inferred."),
]
Structures = Annotated[
    list[str] | None,
    typer.Option(
        "--structure",
        metavar="NAME=CLASS",
        help="What a SEG, RTSTRUCT or dataset.json label is: gland, pz, tz, lesion or ignore. Repeatable.",
    ),
]
Series = Annotated[
    list[str] | None,
    typer.Option(
        "--series",
        metavar="CHANNEL=NUMBER",
        help="The DICOM series for t2w, adc, hbv or dwi, by its number or a pattern for its description. Repeatable.",
    ),
]


def read_options(
    labels_by_index: bool = False,
    labels_by_position: bool = False,
    adc_unit: str | None = None,
    structures: list[str] | None = None,
    series: list[str] | None = None,
) -> "ReadOptions":
    from pcaunet.cohort.case import ReadOptions, series_choice

    if labels_by_index and labels_by_position:
        raise PcaunetError(
            "--labels-by-index and --labels-by-position exclude each other. "
            "Pass one, or choose case by case in a manifest's labels_by column."
        )
    named = [_pair(text, "--structure", "NAME=CLASS", text.rpartition("=")) for text in structures or ()]
    chosen = [_pair(text, "--series", "CHANNEL=NUMBER", text.partition("=")) for text in series or ()]
    content = {
        "labels_by": "index" if labels_by_index else "position" if labels_by_position else None,
        "adc_unit": adc_unit and adc_unit.lower().replace("²", "2"),
        "structures": {name: kind.lower() for name, kind in named},
        "series": {channel.lower(): series_choice(choice) for channel, choice in chosen},
    }
    return ReadOptions.parse(content, "the command line")


def _pair(text: str, option: str, form: str, parts: tuple[str, str, str]) -> tuple[str, str]:
    key, value = parts[0].strip(), parts[2].strip()
    if not key or not value:
        raise PcaunetError(f"{option} got '{text}'. Write it as {form}.")
    return key, value

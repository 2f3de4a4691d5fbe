"""Static pages: one file each, with every value escaped and no outside request."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pcaunet import __version__
from pcaunet.files import write_bytes
from pcaunet.reporting.vocabulary import describe, rounded

MISSING = "–"


def write_page(path: Path, template: str, **context: Any) -> None:
    """`template` is a file in templates/ that extends base.html."""
    page = _environment().get_template(template).render(context)
    write_bytes(path, page.encode(errors="backslashreplace"))


def data_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_uri(picture: Any, kind: str = "png", **options: Any) -> str:
    """Of a Pillow image. `options` go to its encoder."""
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return data_uri(buffer.getvalue(), kind)


def _fixed(value: float | None, digits: int = 1) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def _percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0%}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(version=__version__, describe=describe)
    environment.filters.update(fixed=_fixed, percent=_percent, rounded=rounded, counted=_counted)
    return environment

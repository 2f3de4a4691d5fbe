"""JSON documents that people read and edit, checked when they are opened."""

import difflib
import json
import re
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from pcaunet.errors import PcaunetError
from pcaunet.files import write_text

_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.e,\s]+\]")


def set_key(content: dict[str, Any], dotted_key: str, value: Any) -> None:
    *sections, name = dotted_key.split(".")
    for section in sections:
        content[section] = content.get(section) or {}
        content = content[section]
    content[name] = value


class Document(BaseModel):
    """Frozen, and strict about keys. A document with a `format_version` field refuses a later version by name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, content: Any, source: str) -> Self:
        if isinstance(content, dict) and "format_version" in cls.model_fields:
            found, known = content.get("format_version"), cls.model_fields["format_version"].default
            if isinstance(found, int) and found > known:
                raise PcaunetError(f"{source} has format version {found}; this release reads {known}. Upgrade pcaunet.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problems = "; ".join(cls._explain(problem) for problem in error.errors())
            raise PcaunetError(f"{source}: {problems}.") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.parse(json.loads(path.read_bytes()), str(path))
        except ValueError as error:
            raise PcaunetError(f"{path} is not valid JSON: {error}. Correct it, or make it again.") from None

    @classmethod
    def load_if_whole(cls, path: Path) -> Self | None:
        """For what can be made again."""
        try:
            return cls.load(path)
        except (FileNotFoundError, PcaunetError):
            return None

    def to_json(self) -> str:
        """With each list of numbers on one line."""
        text = self.model_dump_json(indent=2)
        return _LIST_OF_NUMBERS.sub(lambda found: json.dumps(json.loads(found[0])), text) + "\n"

    def save(self, path: Path) -> None:
        write_text(path, self.to_json())

    @classmethod
    def _explain(cls, problem: Any) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            cause = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {cause}" if key else cause
        return cls.describe_unknown(key)

    @classmethod
    def describe_unknown(cls, key: str) -> str:
        known = list(cls.key_types())
        nearest = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, n=1)
        remedy = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(cls.model_fields)}"
        return f"unknown key '{key}' ({remedy})"

    @classmethod
    def key_types(cls) -> dict[str, Any]:
        """Every key with its type and limits, nested ones with dots."""
        found = {}
        for name, field in cls.model_fields.items():
            found[name] = field.rebuild_annotation()
            arguments = get_args(field.annotation)
            if get_origin(field.annotation) is dict:
                found |= {f"{name}.{key}": arguments[1] for key in get_args(arguments[0])}
            for kind in (field.annotation, *arguments):
                if isinstance(kind, type) and issubclass(kind, Document):
                    found |= {f"{name}.{key}": nested for key, nested in kind.key_types().items()}
        return found

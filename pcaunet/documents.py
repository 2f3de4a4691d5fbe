"""JSON documents that people read and edit, checked when they are opened."""

import difflib
import json
import re
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from pcaunet.errors import PcaunetError
from pcaunet.files import write_text

_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.e,\s]+\]")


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

    def save(self, path: Path) -> None:
        text = _LIST_OF_NUMBERS.sub(lambda found: json.dumps(json.loads(found[0])), self.model_dump_json(indent=2))
        write_text(path, text + "\n")

    @classmethod
    def _explain(cls, problem: Any) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            cause = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {cause}" if key else cause
        known = cls.keys()
        nearest = difflib.get_close_matches(key, known, n=1)
        remedy = f"did you mean '{nearest[0]}'" if nearest else f"the keys are {', '.join(cls.model_fields)}"
        return f"unknown key '{key}' ({remedy})"

    @classmethod
    def keys(cls) -> list[str]:
        """Every key, nested ones with dots."""
        found = []
        for name, field in cls.model_fields.items():
            found.append(name)
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Document):
                    found += [f"{name}.{key}" for key in kind.keys()]  # noqa: SIM118
        return found

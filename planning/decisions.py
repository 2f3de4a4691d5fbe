"""Who decides each key of the plan: the user first, then the preset, then the planner. Each leaves a reason."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from pcaunet.documents import set_key
from pcaunet.errors import PcaunetError
from pcaunet.plan import Plan
from pcaunet.planning.presets import PRESETS

Value = TypeVar("Value")
_OFF = ("none", "null", "off")


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE as typed: JSON, a bare word, or a list with commas."""
    settings = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise PcaunetError(f"--set got '{text}'. Write it as KEY=VALUE, such as patch_size=96,96,16.")
        settings[key] = _parse_value(value)
    return settings


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if "," in text:
            return [_parse_value(part.strip()) for part in text.strip("[]()").split(",")]
        return None if text.lower() in _OFF else text.lower()


class Decisions:
    def __init__(self, preset: str, settings: Mapping[str, Any]) -> None:
        if preset not in PRESETS:
            raise PcaunetError(f"there is no preset '{preset}'. Choose from {', '.join(PRESETS)}.")
        self.preset = preset
        self.values: dict[str, Any] = {"preset": preset}
        self.reasons: dict[str, str] = {}
        for key, value in PRESETS[preset].items():
            self.overrule(key, value, f"Fixed by the {preset} preset.")
        self.settings = {key: _checked(key, value) for key, value in _flattened(settings).items()}
        for key, value in self.settings.items():
            self.overrule(key, value, "Set by the user.")

    def decide(self, key: str, value: Value, reason: str) -> Value:
        """The key's value: this one, unless the preset or the user has fixed it."""
        if key not in self.values:
            self.values[key], self.reasons[key] = value, reason
        return self.values[key]

    def overrule(self, key: str, value: Any, reason: str) -> None:
        """A value for a key turns its section on, and None for a section turns it off."""
        for other in list(self.values):
            if key.startswith(f"{other}.") or other.startswith(f"{key}."):
                del self.values[other], self.reasons[other]
        self.values[key], self.reasons[key] = value, reason

    def section(self, name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}."): value for key, value in self.values.items() if key.startswith(f"{name}.")}

    def is_off(self, section: str) -> bool:
        return self.values.get(section, True) is None

    def plan(self) -> Plan:
        content: dict[str, Any] = {}
        kept = [key for key in self.values if "." not in key or not self.is_off(key.partition(".")[0])]
        for key in kept:
            set_key(content, key, self.values[key])
        reasons = {key: self.reasons[key] for key in sorted(kept) if key in self.reasons}
        return Plan.parse(content | {"reasons": reasons}, "the plan")


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _checked(key: str, value: Any) -> Any:
    """Before any scan is read, so that a slip costs no time."""
    kinds = Plan.key_types()
    if key not in kinds:
        raise PcaunetError(f"--set: {Plan.describe_unknown(key)}.")
    adapter: TypeAdapter[Any] = TypeAdapter(kinds[key])
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "tuple_type" and not isinstance(value, list):
            return _checked(key, [value])
        raise PcaunetError(f"--set {key}={json.dumps(value, default=str)}: {first['msg']}.") from None

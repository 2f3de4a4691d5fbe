"""How long to train."""

import re
from dataclasses import dataclass

from pcaunet.errors import PcaunetError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:rs?|ours?)?|(d)(?:ays?)?)\s*")


def parse_duration(duration: str | float) -> float:
    """Seconds, from a number of them or from text such as 90s, 10m or 1h30m."""
    if isinstance(duration, str):
        text = duration.strip().lower()
        parts = [] if _PART.sub("", text) else _PART.findall(text)
        seconds = sum(float(number) * _UNIT_SECONDS["".join(unit)] for number, *unit in parts)
    else:
        seconds = duration
    if not seconds > 0:
        raise PcaunetError(f"'{duration}' is not a length of time. Give it with a unit, such as 90s, 10m or 1h30m.")
    return seconds


@dataclass(frozen=True)
class Budget:
    """Of one network, summed across restarts: either steps or seconds."""

    steps: int | None = None
    seconds: float = 0.0

    @property
    def is_long(self) -> bool:
        """Whether a minute of compiling can pay."""
        return self.seconds >= 15 * 60 if self.steps is None else self.steps >= 5_000

    def progress(self, steps: int, seconds: float) -> float:
        if self.steps is not None:
            return steps / self.steps
        return seconds / max(self.seconds, 1e-9) if steps else 0.0

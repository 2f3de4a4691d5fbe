"""One case in memory: its images and its labels."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pcaunet.geometry import Grid, Vector, Volume

Channel = Literal["t2w", "adc", "hbv"]
CHANNELS: tuple[Channel, ...] = ("t2w", "adc", "hbv")
PZ, TZ = 1, 2


@dataclass(frozen=True, kw_only=True)
class Scan:
    case_id: str
    images: Mapping[Channel, Volume]
    """Finite float32, each on its own grid and in its own axis order. ADC is in 1e-6 mm²/s."""
    warnings: tuple[str, ...] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """How each image was chosen and made. It goes into case.json, so it holds no path and no identity."""
    high_b: float | None = None
    """The b-value of the high-b image in s/mm², where it is known."""
    diffusion_shift_mm: Vector | None = None
    """How far registration moved the diffusion images at the gland; None until it has run."""

    @property
    def t2w(self) -> Volume:
        return self.images["t2w"]

    @property
    def middle_box(self) -> Grid:
        """Where to look while the gland is unknown."""
        grid = self.t2w.grid.canonical()
        return grid.covering([grid.centred(grid.centre_mm, (1, 1, 1), (60, 60, 50))])

    @cached_property
    def scan_hash(self) -> str:
        """The same for one T2W in any file format and axis order."""
        return hashlib.sha256(self.t2w.canonical().array[:, ::4, ::4].tobytes()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Labels:
    """uint8 masks on one grid. None means unknown, never background."""

    gland: Volume | None = None
    """0 or 1. Where only zones were given, their union."""
    zones: Volume | None = None
    """0, PZ or TZ."""
    lesion: Volume | None = None
    """0 or 1. All zero for a known negative; None for a positive that has no outline."""
    other_lesions: Mapping[str, Volume] = field(default_factory=dict)
    """Further references by name, such as histology."""
    lesion_values: tuple[int, ...] = ()
    """The values other than 0 that the lesion file held."""
    warnings: tuple[str, ...] = ()

    def by_class(self) -> dict[str, Volume]:
        """A mask for each of gland, pz, tz and lesion that is known."""
        masks = {"gland": self.gland}
        if self.zones:
            masks |= {name: self.zones.with_array(self.zones.array == zone) for name, zone in (("pz", PZ), ("tz", TZ))}
        return {name: mask for name, mask in (masks | {"lesion": self.lesion}).items() if mask}

"""A case's masks, read, checked and placed on one grid."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pcaunet.cohort.case import EITHER_ZONE, Case, Source, is_dicom
from pcaunet.cohort.dicom.study import DicomStudy
from pcaunet.cohort.header import Header
from pcaunet.cohort.images import read_header, read_volume
from pcaunet.cohort.masks import Placement, whole_numbers
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.scan import PZ, TZ, Labels

_ORDER = {"gland": 0, "lesion": 1, "zones": 2}
"""Zones are often cropped to a box, so they are the last to lend their grid."""
_LOWEST_ZONE_DICE = 0.5


def read_labels(case: Case, grid: Grid | None) -> Labels:
    """On `grid`, normally the T2W's in its own axis order. With None, on the grid of the case's first mask."""
    case.check()
    reader = _Reader(case, grid)
    masks = reader.read_all()
    gland, zones = reader.anatomy(masks.pop("gland", None), masks.pop("zones", None))
    lesion = reader.lesion(masks.pop("lesion", None))
    others = {key.removeprefix("lesion:"): _binary(mask) for key, mask in masks.items()}
    return Labels(
        gland=gland,
        zones=zones,
        lesion=lesion,
        other_lesions={name: mask for name, mask in others.items() if not case.cspca or mask.array.any()},
        lesion_values=reader.values.get("lesion", ()),
        warnings=tuple(reader.warnings),
    )


@dataclass
class _Reader:
    case: Case
    grid: Grid | None
    grid_name: str = "T2W"
    files: dict[Path, tuple[Header, Array]] = field(default_factory=dict)
    values: dict[str, tuple[int, ...]] = field(default_factory=lambda: defaultdict(tuple))
    """What each mask's file holds besides 0. DICOM structures have names instead."""
    warnings: list[str] = field(default_factory=list)

    def read_all(self) -> dict[str, Volume]:
        labels = self.case.labels
        masks: dict[str, Volume | None] = {}
        for key in sorted(labels, key=lambda key: (is_dicom(labels[key].path), _ORDER.get(key, len(_ORDER)))):
            source = labels[key]
            in_dicom = is_dicom(source.path) and source.path.exists()
            masks[key] = self._read_structure(key, source.path) if in_dicom else self._read_file(key, source)
        if self.case.dicom and self.case.dicom.structures and not masks.keys() >= _ORDER.keys():
            try:
                masks = {**self._structures(self.case.dicom), **masks}
            except CaseError as error:
                if not masks:
                    raise
                self.warnings.append(f"only the named label files are used; in the DICOM study, {error.cause}")
        return {key: mask for key, mask in masks.items() if mask}

    def _read_file(self, key: str, source: Source) -> Volume:
        header, stored = self._stored(source)
        array, self.values[key], repairs = whole_numbers(stored, key, source)
        if self.grid is None:
            self.grid, self.grid_name = header.grid, f"{key} mask"
        mask, doubts = Placement(self.grid, self.grid_name, self.case.options.labels_by).place(
            array, header, key, source.path
        )
        self.warnings += [f"{key} mask: {warning}" for warning in (*header.warnings, *repairs, *doubts)]
        return mask

    def _stored(self, source: Source) -> tuple[Header, Array]:
        """One file may hold several labels."""
        if source.path not in self.files:
            header = read_header(source)
            self.files[source.path] = header, read_volume(source, header)
        return self.files[source.path]

    def _read_structure(self, key: str, path: Path) -> Volume | None:
        kind = key.partition(":")[0]
        found = self._structures(path, {"gland": "gland", "lesion": "lesion"}.get(kind))
        mask = found.get(kind) or (_binary(found["zones"]) if kind == "gland" and "zones" in found else None)
        if mask is None and (kind != "lesion" or self.case.cspca is None):
            remedy = "Say which structure it is with --structure NAME=CLASS, or leave the cell empty."
            raise CaseError(f"the file is given for the {kind}, but has no such structure", remedy, path)
        return mask

    def _structures(self, source: Path | DicomStudy, sole: Any = None) -> dict[str, Volume]:
        from pcaunet.cohort.dicom.labels import read_structures

        found = read_structures(source, self.case.options, self.grid, sole=sole)
        self.grid = self.grid or next((mask.grid for mask in found.values()), None)
        return found

    def anatomy(self, gland: Volume | None, zones: Volume | None) -> tuple[Volume | None, Volume | None]:
        for key, mask in (("gland", gland), ("zones", zones)):
            if mask and not mask.array.any():
                raise self._error(key, "is empty", "Outline it, or take the mask out of the cohort.")
        if gland and len(self.values["gland"]) > 1:
            self.warnings.append(f"the gland mask holds the values {_listed(self.values['gland'])}; all count as gland")
        if zones is None:
            return gland and _binary(gland), None
        mapped = "zones" in self.case.labels and self.case.labels["zones"].values
        if not mapped and not set(self.values["zones"]) <= {PZ, TZ}:
            fault = f"holds the values {_listed(self.values['zones'])}"
            raise self._error("zones", fault, f"Label PZ as {PZ} and TZ, with the central zone, as {TZ}.")
        union = _binary(zones)
        gland = _binary(gland) if gland else union
        shared, both = (
            np.count_nonzero(gland.array & union.array),
            np.count_nonzero(gland.array) + np.count_nonzero(union.array),
        )
        if (dice := 2 * shared / both) < _LOWEST_ZONE_DICE:
            self.warnings.append(f"the gland mask and the zones barely agree (Dice {dice:.2f}); one of them is wrong")
        return gland, self._checked_zones(zones)

    def _checked_zones(self, zones: Volume) -> Volume | None:
        where = np.flatnonzero(zones.array != 0)
        values, index_zyx = zones.array.ravel()[where], np.transpose(np.unravel_index(where, zones.array.shape))
        if PZ not in values or TZ not in values:
            self.warnings.append("the zones mask holds only one zone, so the zones count as unknown")
            return None
        pz_mm, tz_mm = (zones.grid.position_mm(index_zyx[values == zone].mean(0)) for zone in (PZ, TZ))
        if pz_mm[1] < tz_mm[1] - 1:
            self.warnings.append(f"PZ lies in front of TZ in the zones mask; check that {PZ} is PZ and {TZ} is TZ")
        if EITHER_ZONE not in values:
            return zones
        from scipy.spatial import KDTree

        known, position_mm = values != EITHER_ZONE, zones.grid.position_mm(index_zyx)
        filled = zones.array.copy()
        filled.flat[where[~known]] = values[known][KDTree(position_mm[known]).query(position_mm[~known])[1]]
        return zones.with_array(filled)

    def lesion(self, mask: Volume | None) -> Volume | None:
        cspca, counted = self.case.cspca, self.case.options.lesion_values
        if mask is None:
            return Volume(np.zeros(self.grid.shape_zyx, np.uint8), self.grid) if cspca is False and self.grid else None
        if counted is not None and (dropped := set(self.values["lesion"]) - set(counted)):
            mask = mask.with_array(_without(mask.array, dropped))
            if cspca is not False and not mask.array.any():
                outcome = "has no outline" if cspca else "is a negative"
                self.warnings.append(
                    f"the lesion mask holds only {_listed(self.values['lesion'])}, which is not among the values "
                    f"that count as lesion, so the case {outcome}"
                )
        if not mask.array.any():
            return None if cspca else mask
        if cspca is False:
            self.warnings.append("cspca is 0, but the lesion mask is not empty; its outline counts as a lesion")
        return _binary(mask)

    def _error(self, key: str, fault: str, remedy: str) -> CaseError:
        source = self.case.labels.get(key)
        return CaseError(f"the {key} mask {fault}", remedy, source.path if source else None)


def _binary(mask: Volume) -> Volume:
    return mask.with_array((mask.array != 0).view(np.uint8))


def _without(array: Array, values: set[int]) -> Array:
    for value in values:
        array = array * (array != value)
    return array


def _listed(values: tuple[int, ...]) -> str:
    return ", ".join(map(str, values))

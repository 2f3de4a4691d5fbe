"""plan.html: the fingerprint in plots, the plan with its reasons, and the labels on each case."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from pcaunet.fingerprint import Fingerprint, measures
from pcaunet.geometry import Array
from pcaunet.plan import Plan
from pcaunet.preprocessing.cache import CachedCase
from pcaunet.preprocessing.stacks import FULL
from pcaunet.reporting.charts import Histogram
from pcaunet.reporting.pages import picture_uri, write_page
from pcaunet.reporting.pictures import COLOURS, display_range, grey
from pcaunet.reporting.vocabulary import CHANNEL_TITLES, CLASS_TITLES, MEASURES

_TILE = 132
_OUTLINED = ("pz", "gland", "lesion")


def write_plan_page(
    path: Path,
    plan: Plan,
    fingerprint: Fingerprint,
    cached: Mapping[str, CachedCase],
    splits: Mapping[str, Sequence[str]],
) -> None:
    """`splits` gives the validation cases of each fold."""
    values = defaultdict(list)
    for case in fingerprint.cases:
        for name, value in measures(case).items():
            values[name].append(value)
    by_id = {case.case_id: case for case in fingerprint.cases}
    odd_first = sorted(by_id.values(), key=lambda case: -len(fingerprint.outliers.get(case.case_id, ())))
    settings = plan.model_dump(mode="json", exclude={"reasons"})
    drawn = {name for case in cached.values() for stack in case.labels for name in stack.names}
    write_page(
        path,
        "plan.html",
        plan=plan,
        fingerprint=fingerprint,
        histograms=[Histogram.of(name, values[name]) for name in MEASURES if name in values],
        decisions=[(key, _setting(settings, key), plan.reasons[key]) for key in _in_plan_order(plan)],
        settings=[(key, _setting(settings, key)) for key in _leaf_keys(settings)],
        folds={name: [by_id[case_id] for case_id in case_ids] for name, case_ids in splits.items()},
        fold_of={case_id: name for name, case_ids in splits.items() for case_id in case_ids},
        cases=((case, _overlay(cached[case.case_id])) for case in odd_first),
        tiles=[*(f"axial {CHANNEL_TITLES[name]}" for name in plan.channels), "sagittal T2W"],
        tile_pixels=_TILE,
        legend={CLASS_TITLES[name]: COLOURS[name] for name in _OUTLINED if name in drawn},
        stand_ins={case_id for case_id, case in cached.items() if case.stand_ins},
    )


def _in_plan_order(plan: Plan) -> list[str]:
    places = {name: place for place, name in enumerate(Plan.model_fields)}
    return sorted(plan.reasons, key=lambda key: places.get(key.partition(".")[0], len(places)))


def _leaf_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        yield from (f"{key}.{inner}" for inner in _leaf_keys(value)) if isinstance(value, dict) else (key,)


def _setting(settings: Any, key: str) -> str:
    """As plan.json spells it, less the quotes."""
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return json.dumps(settings, ensure_ascii=False).replace('"', "")


def _overlay(case: CachedCase) -> str:
    """What the network is trained on, cut through the lesion, or else through the gland."""
    images, grid = case.main.images.array, case.main.images.grid
    targets = {name: array for stack in case.labels for name, array in zip(stack.names, stack.array, strict=True)}
    z, x = grid.shape_zyx[0] // 2, grid.shape_zyx[2] // 2
    for name in ("lesion", "gland"):
        if name in targets and (areas := targets[name].sum((1, 2), np.uint32)).any():
            z = int(areas.argmax())
            x = int(targets[name][z].sum(0).argmax())
            break
    width_mm, depth_mm, height_mm = grid.extent_mm
    pixels_per_mm = _TILE / max(grid.extent_mm)
    axial, sagittal = np.s_[z], np.s_[::-1, :, x]
    views = [(image, axial, (width_mm, depth_mm)) for image in images] + [(images[0], sagittal, (depth_mm, height_mm))]
    sheet = Image.new("RGB", (_TILE * len(views), _TILE))
    outlines: dict[bool, list[tuple[str, Array]]] = {}
    for number, (image, cut, extent_mm) in enumerate(views):
        width, height = (max(1, round(length * pixels_per_mm)) for length in extent_mm)
        if (cut is axial) not in outlines:
            outlines[cut is axial] = [
                (name, _rim(_resized(targets[name][cut], width, height) > FULL // 2))
                for name in _OUTLINED
                if name in targets
            ]
        plane = np.asarray(image[cut], np.float32)
        tile = _resized(grey(plane, *display_range(plane[::2, ::2])), width, height)[..., None].repeat(3, -1)
        for name, rim in outlines[cut is axial]:
            tile[rim] = ImageColor.getrgb(COLOURS[name])
        sheet.paste(Image.fromarray(tile), (number * _TILE + (_TILE - width) // 2, (_TILE - height) // 2))
    return picture_uri(sheet, "jpeg", quality=60, subsampling=0)


def _resized(plane: Array, width: int, height: int) -> Array:
    return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize((width, height), Image.Resampling.BILINEAR))


def _rim(mask: Array) -> Array:
    rim = mask.copy()
    rim[1:-1, 1:-1] &= ~(mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:])
    return rim

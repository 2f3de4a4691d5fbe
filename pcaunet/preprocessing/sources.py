"""The images that a case offers, whether files or DICOM series. Listing them reads no voxel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pcaunet.cohort.b_values import cluster_b_values, geometric_mean, is_same_b
from pcaunet.cohort.case import Case, Source
from pcaunet.cohort.dicom.study import LOWEST_HIGH_B, Stack
from pcaunet.cohort.images import read_image
from pcaunet.errors import CaseError
from pcaunet.geometry import Volume

Read = tuple[Volume, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Image:
    read: Callable[[], Read]
    path: Path
    """For error messages."""
    b_value: float | None = None
    stack: Stack | None = None

    def record(self) -> dict[str, Any]:
        """Where it came from, without its path."""
        if self.stack:
            return self.stack.record()
        return {} if self.b_value is None else {"b_value": self.b_value}


@dataclass(frozen=True)
class DiffusionImages:
    adc: Image | None
    high_b: tuple[Image, ...]
    """Given as the high-b channel, or fit for it. The preferred one is first."""
    dwi: dict[float, Image]
    """By rising b-value."""

    @property
    def can_fit(self) -> bool:
        return len(self.dwi) > 1

    def given_high_b(self, b_value: float) -> Image | None:
        """The one at that b-value. A file that the user calls high-b is trusted where its b-value is unknown."""
        for image in self.high_b:
            if (image.stack is None and image.b_value is None) or is_same_b(image.b_value, b_value):
                return image
        return None


def t2w_image(case: Case) -> Image | None:
    return _given(case.images.get("t2w"), case.dicom and case.dicom.t2w)


def diffusion_images(case: Case) -> DiffusionImages:
    """Files that the user names come before what a DICOM study holds."""
    study = case.dicom
    dwi = _from_dwi_files(case.dwi) if case.dwi else [_from_stack(stack) for stack in (study.dwi if study else ())]
    by_b = {image.b_value: image for image in dwi if image.b_value is not None}
    if "hbv" in case.images:
        high_b = [_from_source(case.images["hbv"])]
    else:
        high_b = [_from_stack(stack) for stack in (study.high_b if study else ())]
        high_b += [image for b_value, image in by_b.items() if b_value >= LOWEST_HIGH_B]
    return DiffusionImages(_given(case.images.get("adc"), study and study.adc), tuple(high_b), by_b)


def _given(source: Source | None, stack: Stack | None) -> Image | None:
    return _from_source(source) if source else _from_stack(stack) if stack else None


def _from_source(source: Source) -> Image:
    return Image(partial(read_image, source), source.path, source.b_value)


def _from_stack(stack: Stack) -> Image:
    from pcaunet.cohort.dicom.pixels import read_stack

    return Image(partial(read_stack, stack), stack.frames[0][0].parent, stack.b_value, stack)


def _from_dwi_files(sources: Sequence[Source]) -> list[Image]:
    images = [image for source in sources for image in _weighted_volumes(source)]
    groups = cluster_b_values(images, lambda image: image.b_value or 0.0)
    return [Image(partial(_read_trace, group), group[0].path, b_value) for b_value, group in groups.items()]


def _weighted_volumes(source: Source) -> list[Image]:
    if source.b_value is not None:
        return [_from_source(source)]
    if source.path.is_dir():
        from pcaunet.cohort.dicom.find import find_dwi

        return [_from_stack(stack) for stack in find_dwi(source.path)]
    b_values = _read_bval(source.bval_path)
    return [
        _from_source(source.model_copy(update={"component": index, "b_value": b_value}))
        for index, b_value in enumerate(b_values)
    ]


def _read_bval(path: Path) -> list[float]:
    remedy = "Put a .bval file beside the 4D image, with one b-value in s/mm² for each volume."
    try:
        b_values = [float(word) for word in path.read_text("utf-8-sig").replace(",", " ").replace(";", " ").split()]
    except FileNotFoundError:
        raise CaseError("the diffusion image has no b-values", remedy, path) from None
    except (OSError, ValueError) as error:
        raise CaseError(f"the b-values cannot be read: {error}", remedy, path) from None
    if not b_values or not all(0 <= b_value < np.inf for b_value in b_values):
        raise CaseError("the b-values are missing or negative", remedy, path)
    return b_values


def _read_trace(images: Sequence[Image]) -> Read:
    """Of the directions and repeats at one b-value."""
    volumes, warnings = zip(*(image.read() for image in images), strict=True)
    grid = volumes[0].grid
    trace = geometric_mean([volume.resampled(grid).array for volume in volumes])
    return Volume(trace, grid), [warning for some in warnings for warning in some]

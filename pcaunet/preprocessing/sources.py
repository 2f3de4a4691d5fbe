"""The images that a case offers, whether files or DICOM series. Listing them reads no voxel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pcaunet.cohort.b_values import cluster_b_values, geometric_mean, is_same_b
from pcaunet.cohort.case import Case, Source, is_dicom
from pcaunet.cohort.dicom.study import LOWEST_HIGH_B, Stack
from pcaunet.cohort.images import read_b_values, read_dwi, read_header, read_image
from pcaunet.geometry import Volume

Read = tuple[Volume, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Image:
    read: Callable[[], Read]
    path: Path
    """For error messages."""
    b_value: float | None = None
    stack: Stack | None = None
    is_named: bool = False
    """Whether the user said what it is."""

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
            if (image.is_named and image.b_value is None) or is_same_b(image.b_value, b_value):
                return image
        return None


def t2w_image(case: Case) -> Image | None:
    return _given(case.images.get("t2w"), case.dicom.t2w if case.dicom else None)


def diffusion_images(case: Case) -> DiffusionImages:
    """Files that the user names come before what a DICOM study holds."""
    study = case.dicom
    dwi = _from_dwi_files(case.dwi) if case.dwi else [_from_stack(stack) for stack in (study.dwi if study else ())]
    by_b = {image.b_value: image for image in dwi if image.b_value is not None}
    if "hbv" in case.images:
        high_b = [_from_source(case.images["hbv"])]
    else:
        is_named = study is not None and "hbv" in case.options.series
        high_b = [replace(_from_stack(stack), is_named=is_named) for stack in (study.high_b if study else ())]
        high_b += [image for b_value, image in by_b.items() if b_value >= LOWEST_HIGH_B and not is_named]
    return DiffusionImages(_given(case.images.get("adc"), study.adc if study else None), tuple(high_b), by_b)


def _given(source: Source | None, stack: Stack | None) -> Image | None:
    return _from_source(source) if source else _from_stack(stack) if stack else None


def _from_source(source: Source) -> Image:
    if is_dicom(source.path) and source.path.exists():
        from pcaunet.cohort.dicom.find import find_series

        stack = find_series(source.path)
        return replace(_from_stack(stack), b_value=source.b_value or stack.b_value, is_named=True)
    return Image(partial(read_image, source), source.path, source.b_value, is_named=True)


def _from_stack(stack: Stack) -> Image:
    from pcaunet.cohort.dicom.pixels import read_stack

    return Image(partial(read_stack, stack), stack.frames[0][0].parent, stack.b_value, stack)


def _from_dwi_files(sources: Sequence[Source]) -> list[Image]:
    images = [image for source in sources for image in _weighted_volumes(source)]
    groups = cluster_b_values(images, lambda image: image.b_value or 0.0)
    return [replace(group[0], read=partial(_read_trace, group), b_value=b_value) for b_value, group in groups.items()]


def _weighted_volumes(source: Source) -> list[Image]:
    if is_dicom(source.path) and source.path.exists():
        from pcaunet.cohort.dicom.find import find_dwi

        return [_from_stack(stack) for stack in find_dwi(source.path)]
    read_file = cache(partial(read_dwi, [source]))

    def read(index: int) -> Read:
        volumes, warnings = read_file()
        return volumes[index][1], warnings

    b_values = read_b_values(source, read_header(source).volumes)
    return [Image(partial(read, index), source.path, b_value) for index, b_value in enumerate(b_values)]


def _read_trace(images: Sequence[Image]) -> Read:
    """Of the directions and repeats at one b-value."""
    volumes, warnings = zip(*(image.read() for image in images), strict=True)
    grid = volumes[0].grid
    trace = geometric_mean([volume.resampled(grid).array for volume in volumes])
    return Volume(trace, grid), [warning for some in warnings for warning in some]

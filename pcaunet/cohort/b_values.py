"""Telling b-values apart, and combining the images that share one. All are in s/mm²."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median_low
from typing import TypeVar

import numpy as np

from pcaunet.geometry import Array

T = TypeVar("T")


def is_same_b(first: float | None, second: float | None) -> bool:
    """Scanners record the effective b-value, which strays from the nominal one by slice and direction."""
    return first is not None and second is not None and abs(first - second) <= max(5.0, 0.01 * max(first, second))


def cluster_b_values(items: Iterable[T], b_value: Callable[[T], float]) -> dict[float, list[T]]:
    """By rising b-value."""
    groups: list[list[T]] = []
    for item in sorted(items, key=b_value):
        if not groups or not is_same_b(b_value(groups[-1][-1]), b_value(item)):
            groups.append([])
        groups[-1].append(item)
    return {median_low(map(b_value, group)): group for group in groups}


def geometric_mean(images: Sequence[Array]) -> Array:
    """Of images weighted along several directions, this is the trace image."""
    if len(images) == 1:
        return images[0]
    with np.errstate(divide="ignore"):
        return np.exp(sum(np.log(np.maximum(image, 0), dtype=np.float32) for image in images) / np.float32(len(images)))

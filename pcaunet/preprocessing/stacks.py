"""Named channels on one grid, stored so that they can be memory-mapped."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np

from pcaunet.documents import Document
from pcaunet.files import write_bytes
from pcaunet.geometry import Array, Grid, Volume

FULL = 255
"""A voxel that lies wholly in a class."""


def mapped(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r"))


class Stack(Document):
    path: Path
    names: tuple[str, ...]
    grid: Grid

    @classmethod
    def write(cls, path: Path, channels: Mapping[str, Array], grid: Grid, dtype: type) -> "Stack":
        cls.save_array(path, np.array(list(channels.values()), dtype).reshape(len(channels), *grid.shape_zyx))
        return cls(path=path, names=tuple(channels), grid=grid)

    @staticmethod
    def save_array(path: Path, array: Array) -> None:
        # Through memory, since np.save reports a full disk without naming it.
        np.save(content := BytesIO(), array)
        write_bytes(path, content.getvalue())

    @property
    def array(self) -> Array:
        """(channel, z, y, x), mapped anew each time: a large cohort would run out of open files."""
        return mapped(self.path)

    def volume(self, name: str) -> Volume:
        return Volume(self.array[self.names.index(name)], self.grid)

    def is_whole(self) -> bool:
        try:
            return self.array.shape == (len(self.names), *self.grid.shape_zyx)
        except (OSError, ValueError, EOFError):
            return False

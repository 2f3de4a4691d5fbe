"""The voxels whose score a heat map explains."""

import glob
import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from pcaunet.cohort.case import Source, data_files
from pcaunet.cohort.images import read_header, read_volume
from pcaunet.cohort.masks import Placement, whole_numbers
from pcaunet.errors import PcaunetError
from pcaunet.files import content_hash, file_hash
from pcaunet.geometry import Volume
from pcaunet.plan import ClassName
from pcaunet.prediction import Prediction
from pcaunet.scan import Labels, Scan

_CASE = "{case}"


@dataclass(frozen=True, repr=False)
class MaskFiles:
    """A mask's path, in which {case} stands for the case's id. Its repr follows the files' content, not their place."""

    pattern: str

    def __post_init__(self) -> None:
        if not self._paths():
            raise PcaunetError(
                f"no mask file matches '{self.pattern}'. The voxels to explain are 'predicted', a lesion's number, "
                f"or a mask's path, in which {_CASE} stands for the case's id."
            )

    def _paths(self) -> list[Path]:
        found = glob.glob("*".join(map(glob.escape, self.pattern.split(_CASE))))  # noqa: PTH207 (may be absolute)
        return sorted(filter(Path.is_file, map(Path, found)))

    @cached_property
    def _hash(self) -> str:
        return content_hash([[path.name, *map(file_hash, (path, *data_files(path)))] for path in self._paths()])

    def __repr__(self) -> str:
        return f"MaskFiles({self._hash})"

    def read(self, scan: Scan) -> Volume:
        source = Source(path=Path(self.pattern.replace(_CASE, scan.case_id)))
        header = read_header(source)
        array, _, _ = whole_numbers(read_volume(source, header), "Grad-CAM", source)
        return Placement(scan.t2w.grid, "T2W", "position").place(array, header, "Grad-CAM", source.path)[0]


Voxels = Literal["predicted"] | int | Volume | MaskFiles


def describe(voxels: Voxels) -> str:
    """Equal only for equal voxels, in any process."""
    if not isinstance(voxels, Volume):
        return repr(voxels)
    return f"Mask({content_hash([hashlib.sha256(np.packbits(voxels.array != 0).tobytes()).hexdigest(), voxels.grid])})"


def voxel_parts(voxels: Voxels, class_name: ClassName, prediction: Prediction) -> dict[str, Volume]:
    """The set as named masks, of which none is empty: one for each predicted lesion, or else a single one."""
    if isinstance(voxels, MaskFiles):
        voxels = voxels.read(prediction.scan)
    if isinstance(voxels, Volume):
        masks = {"mask": voxels}
    elif class_name == "lesion" and (found := prediction.detection):
        numbers = [voxels] if isinstance(voxels, int) else range(1, found.lesion_count + 1)
        masks = {f"lesion {number}": found.lesions.with_array(found.lesions.array == number) for number in numbers}
    else:
        masks = {class_name: Labels(gland=prediction.gland, zones=prediction.zones).by_class()[class_name]}
    return {name: mask.with_array(mask.array != 0) for name, mask in masks.items() if mask.array.any()}

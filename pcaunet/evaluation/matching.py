"""Pairs candidates with reference lesions by PI-CAI's rules."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from pcaunet.documents import Document
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Volume

SMALLEST_HIT_IOU = 0.1
_PICAI_EPSILON = 1e-8
"""PI-CAI adds this to both sides of the IoU, which decides between equal overlaps."""


class Matches(Document):
    hits: tuple[float, ...] = ()
    """The scores of the candidates that found a lesion."""
    false_positives: tuple[float, ...] = ()
    misses: int = 0

    @property
    def lesion_count(self) -> int:
        return len(self.hits) + self.misses


@dataclass(frozen=True)
class Components:
    """The 26-connected parts of a volume, as a list of voxels, since nearly all of a volume is empty."""

    voxels: Array
    """Flat indices, rising."""
    parts: Array
    """For each voxel, its component, from 0."""
    values: Array

    @classmethod
    def none(cls) -> "Components":
        return cls(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))

    @classmethod
    def of(cls, volume: Volume) -> "Components":
        filled = volume.array != 0
        voxels = np.flatnonzero(filled)
        if not voxels.size:
            return cls.none()
        index_zyx = np.unravel_index(voxels, filled.shape)
        box = tuple(slice(index.min(), index.max() + 1) for index in index_zyx)
        numbers, _ = ndimage.label(filled[box], np.ones((3, 3, 3)))
        return cls(voxels, numbers[filled[box]] - 1, volume.array[index_zyx].astype(np.float32))

    @property
    def sizes(self) -> Array:
        return np.bincount(self.parts)

    @property
    def peaks(self) -> Array:
        peaks = np.zeros(len(self.sizes), np.float32)
        np.maximum.at(peaks, self.parts, self.values)
        return peaks


def candidates_in(detection_map: Volume) -> Components:
    candidates = Components.of(detection_map)
    if not (np.isfinite(candidates.values) & (candidates.values >= 0)).all():
        raise CaseError("the detection map holds negative or non-finite scores", "Write 0 outside the candidates.")
    if (values := len(np.unique(candidates.values))) > len(candidates.sizes):
        raise CaseError(
            f"the detection map holds {values} scores in {len(candidates.sizes)} regions, as a probability map would",
            "Fill each candidate with one score, or pass --flat probability for a folder of probability maps.",
        )
    return candidates


def match(candidates: Components, lesions: Components) -> Matches:
    """One to one: as many pairs as there can be, and then the most overlap."""
    shared = np.zeros((len(lesions.sizes), len(candidates.sizes)))
    _, in_lesion, in_candidate = np.intersect1d(lesions.voxels, candidates.voxels, True, return_indices=True)
    np.add.at(shared, (lesions.parts[in_lesion], candidates.parts[in_candidate]), 1)
    iou = (shared + _PICAI_EPSILON) / (lesions.sizes[:, None] + candidates.sizes - shared + _PICAI_EPSILON)
    enough = iou >= SMALLEST_HIT_IOU
    lesion, candidate = linear_sum_assignment(np.where(enough, 1 + iou, 0), maximize=True)
    scores = candidates.peaks
    hits = scores[candidate[enough[lesion, candidate]]]
    # A further candidate on a lesion that is already found is neither a hit nor a false positive.
    false_positives = scores[~enough.any(axis=0)]
    return Matches(hits=hits.tolist(), false_positives=false_positives.tolist(), misses=len(shared) - len(hits))

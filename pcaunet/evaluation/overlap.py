"""How well one mask agrees with its reference."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pcaunet.documents import Document
from pcaunet.geometry import Array, Volume


class Overlap(Document):
    dice: float
    hd95_mm: float
    """The larger of the two directed 95th percentiles."""
    surface_distance_mm: float
    """The mean over the surface voxels of both masks."""
    reference_ml: float
    predicted_ml: float

    @property
    def volume_error_ml(self) -> float:
        return abs(self.predicted_ml - self.reference_ml)

    @property
    def volume_error_percent(self) -> float:
        return 100 * self.volume_error_ml / self.reference_ml

    @property
    def volume_bias_ml(self) -> float:
        return self.predicted_ml - self.reference_ml


def measure_overlap(predicted: Volume, reference: Volume) -> Overlap:
    """Of two boolean masks on one grid. The reference is not empty."""
    grid = reference.grid
    if box := reference.with_array(reference.array | predicted.array).bounding_box():
        predicted, reference = predicted.cropped(box), reference.cropped(box)
    if predicted.array.any():
        surfaces = _surface(predicted.array), _surface(reference.array)
        directed = [_distances_mm(*pair, grid.spacing_mm[::-1]) for pair in (surfaces, surfaces[::-1])]
    else:
        # The worst that the image allows. Leaving the case out would reward a miss.
        directed = [np.array([np.linalg.norm(grid.extent_mm)])]
    shared = np.count_nonzero(predicted.array & reference.array)
    return Overlap(
        dice=2 * shared / (np.count_nonzero(predicted.array) + np.count_nonzero(reference.array)),
        hd95_mm=max(float(np.percentile(distances, 95)) for distances in directed),
        surface_distance_mm=np.concatenate(directed).mean(),
        reference_ml=reference.volume_ml,
        predicted_ml=predicted.volume_ml,
    )


def _surface(mask: Array) -> Array:
    """The voxels with a face on the outside."""
    return mask & ~ndimage.binary_erosion(mask)


def _distances_mm(source: Array, target: Array, spacing_zyx_mm: tuple[float, ...]) -> Array:
    tree = KDTree(np.argwhere(target) * spacing_zyx_mm, leafsize=32, balanced_tree=False, compact_nodes=False)
    apart, _ = tree.query(np.argwhere(source & ~target) * spacing_zyx_mm)
    return np.append(apart, np.zeros(np.count_nonzero(source & target)))

"""Small masks, detection maps and scored cases."""

import numpy as np
from scipy import ndimage

from pcaunet.evaluation.matching import Matches
from pcaunet.evaluation.scoring import CaseScore
from pcaunet.geometry import Grid, Volume

GRID = Grid((24, 24, 8), (0.5, 0.5, 3.0), (-10.0, 4.0, 20.0))


def painted(*boxes, grid=GRID, dtype=np.float32):
    """Each box is (z, y, x slices, value)."""
    array = np.zeros(grid.shape_zyx, dtype)
    for where, value in boxes:
        array[where] = value
    return Volume(array, grid)


def mask(*boxes, grid=GRID):
    return painted(*[(where, 1) for where in boxes], grid=grid, dtype=np.uint8)


def random_case(random):
    """A reference and a map with hits, near misses, split and merged lesions, and tied scores."""

    def box(start):
        return tuple(map(slice, start, start + random.integers((1, 2, 2), (4, 8, 8))))

    starts = random.integers(0, (6, 20, 20), (random.choice([0, 0, 1, 2, 4]), 3))
    near = [np.abs(start + random.integers((-1, -3, -3), (2, 4, 4))) for start in starts for _ in range(2)]
    stray = random.integers(0, (6, 20, 20), (random.integers(3), 3))
    numbers, count = ndimage.label(mask(*map(box, [*near, *stray])).array, np.ones((3, 3, 3)))
    scores = np.append(0, random.integers(1, 30, count) / 30).astype(np.float32)
    return mask(*map(box, starts)), Volume(scores[numbers], GRID)


def scored(case_id, hits=(), false_positives=(), misses=0, patient=None):
    return CaseScore(
        case_id=str(case_id),
        patient=str(case_id if patient is None else patient),
        outputs=("detection_map",),
        positive={"lesion": bool(len(hits) + misses)},
        case_score=max([*hits, *false_positives], default=0),
        matches={"lesion": Matches(hits=hits, false_positives=false_positives, misses=misses)},
    )

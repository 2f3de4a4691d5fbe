"""Saha's population prior: where in the gland cancer lies, averaged over the training cases.

It is kept in the gland's own frame, whose unit is the gland's radius and whose x, y, z run left, posterior, superior.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from pcaunet.errors import CaseError, PcaunetError
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.scan import PZ, TZ, Labels

MAX_MU = 1 / 3
# Out to 1.8 radii, since lesions grow through the capsule. A voxel is about 1.6 mm in a median gland.
FRAME = Grid((1, 1, 1), (1.0, 1.0, 1.0)).centred((0, 0, 0), (48, 48, 48), (0.075, 0.075, 0.075))
# The relative difference of two variances at which half of the turn that they suggest is believed.
_ROUNDNESS = 0.1


@dataclass(frozen=True, eq=False)
class Prior:
    probability: Array
    """float32, on FRAME."""
    mu: float
    lesion_cases: int
    """How many cases had their lesions known, negatives included."""
    zone_cases: int
    peak: float
    """What the network's channel is divided by."""

    @classmethod
    def build(cls, cases: Iterable[Labels], mu: float) -> "Prior":
        """The mean of the paper's maps: 1 in lesions, else 3μ in PZ, μ in TZ and 0 outside.

        That mean is P(lesion) + P(no lesion) × mean(zone weight | no lesion). Each factor is taken from the cases
        that have its label, so a missing label lowers nothing. A case without a gland cannot be placed and is left out.
        """
        if not 0 <= mu <= MAX_MU:
            raise PcaunetError(f"the prior's mu is {mu}. Choose a value from 0 to 0.33.")
        lesion_sum, zone_sum, benign_sum = np.zeros((3, *FRAME.shape_zyx))
        lesion_cases = zone_cases = 0
        zone_weights = np.zeros(max(PZ, TZ) + 1, np.float32)
        zone_weights[[PZ, TZ]] = 3 * mu, mu
        for case in cases:
            if case.gland is None or not case.gland.array.any():
                continue
            to_patient = gland_frame(case.gland)
            lesion: Array | float = 0.0
            if case.lesion is not None:
                lesion_cases += 1
                if case.lesion.array.any():
                    lesion = _sampled(case.lesion.with_array(case.lesion.array > 0), FRAME, to_patient)
                    lesion_sum += lesion
            if case.zones is not None:
                zone_cases += 1
                weights = zone_weights[case.zones.array]
                if case.lesion is not None:
                    weights[case.lesion.array > 0] = 0
                zone_sum += _sampled(case.zones.with_array(weights), FRAME, to_patient)
                benign_sum += 1 - lesion
        prevalence = lesion_sum / max(lesion_cases, 1)
        probability = prevalence + (1 - prevalence) * zone_sum / np.maximum(benign_sum, 1e-6)
        if not probability.any():
            raise PcaunetError(
                "the prior is empty: no training case has a gland with a lesion, or with zones and mu above 0. "
                "Add such cases, or plan without the prior."
            )
        probability = probability.clip(0, 1).astype(np.float32)
        return cls(probability, mu, lesion_cases, zone_cases, float(probability.max()))

    def to_arrays(self) -> dict[str, Array]:
        counts = np.array([self.lesion_cases, self.zone_cases])
        return {"probability": self.probability, "mu": np.array([self.mu], float), "cases": counts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Prior":
        lesion_cases, zone_cases = arrays["cases"].tolist()
        probability = np.asarray(arrays["probability"], np.float32)
        return cls(probability, float(arrays["mu"][0]), lesion_cases, zone_cases, float(probability.max()))

    @property
    def asymmetry(self) -> float:
        """(left − right) / (left + right) of the prior's mass: 0 is even, 1 is all on the patient's left."""
        right, left = (half.sum(dtype=float) for half in np.split(self.probability, 2, axis=2))
        return float((left - right) / (left + right))

    def aligned(self, gland: Volume, grid: Grid) -> Volume:
        """On `grid`, translated, oriented and scaled to a gland: a mask or a probability map, on any grid."""
        return Volume(_sampled(Volume(self.probability, FRAME), grid, np.linalg.inv(gland_frame(gland))), grid)


def gland_frame(gland: Volume) -> Array:
    """The 4×4 map from the gland's frame to the patient. It takes the unit ball to the gland's best ellipsoid.

    Principal axes would swap and spin in a near-round gland. The covariance's symmetric root does neither, and the
    turn of the left-right axis is believed only as far as the gland's shape shows it.
    """
    centre_mm, covariance = _moments(gland)
    turn = Rotation.from_rotvec([0, -_turn_of_x(covariance, 2), _turn_of_x(covariance, 1)]).as_matrix()
    variances, axes = np.linalg.eigh(covariance)
    frame = np.eye(4)
    # A solid ellipsoid's variance along an axis is a fifth of that radius squared.
    frame[:3, :3], frame[:3, 3] = axes * np.sqrt(5 * variances) @ axes.T @ turn, centre_mm
    return frame


def _turn_of_x(covariance: Array, towards: int) -> float:
    """The angle from x, towards another axis, of the nearer principal axis in their plane."""
    along, across = covariance[0, 0], covariance[towards, towards]
    elongation = (along - across) / (along + across)
    angle = np.arctan2(2 * covariance[0, towards] * np.sign(elongation), abs(along - across)) / 2
    return float(angle * elongation**2 / (elongation**2 + _ROUNDNESS**2))


def _moments(gland: Volume) -> tuple[Array, Array]:
    """Centre and covariance in the patient. A probability map is cut at half its peak, or its haze would dominate."""
    peak = float(gland.array.max())
    if not peak > 0:
        raise CaseError("the gland is empty, so the prior cannot be aligned", "Check that the scan shows the prostate.")
    index_zyx = np.array(np.unravel_index(np.flatnonzero(gland.array > peak / 2), gland.array.shape), float)
    # A voxel's own variance, 1/12, keeps a one-slice gland from being flat.
    covariance_xyz = np.cov(index_zyx[::-1], bias=True) + np.eye(3) / 12
    steps = gland.grid.affine[:3, :3]
    return gland.grid.position_mm(index_zyx.mean(1)), steps @ covariance_xyz @ steps.T


def _sampled(source: Volume, grid: Grid, to_source: Array) -> Array:
    """Linear, and 0 outside the source. The map may scale and shear, which no Grid can."""
    transform = sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist())
    placed = sitk.Resample(
        source.to_sitk(), grid.size_xyz, transform, sitk.sitkLinear,
        grid.origin_mm, grid.spacing_mm, grid.direction, 0.0, sitk.sitkFloat32,
    )  # fmt: skip
    return sitk.GetArrayFromImage(placed)

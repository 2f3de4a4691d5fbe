"""What a heat map is tested against: maps of randomised networks, and the score after voxels are deleted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.inference.attribution import Probe, layer_names
from pcaunet.inference.gradcam import GradCAM, voxel_weights

DELETED = (0.125, 0.25, 0.5, 1.0)
"""How much is deleted, as a share of the explained volume: a lesion is a thousandth of the crop, a gland a tenth."""
_SHIFTS = 3


@dataclass(frozen=True)
class Trial:
    """One class in one case, under one model. Every array lies on the crop that the members share."""

    hook: GradCAM
    probes: Sequence[Probe]
    parts: Mapping[str, Volume]
    """The trained model's voxel set, which is not empty. It stays the same in every test."""
    seed: int = 0

    @property
    def grid(self) -> Grid:
        return self.probes[0].run.grid

    @cached_property
    def heat(self) -> Array:
        return self._heat(self.probes)

    @cached_property
    def logit_map(self) -> Array:
        """What the prediction alone says: the members' mean log-odds. It is not rectified, so it ranks every voxel."""
        return np.mean(self._log_odds, 0)

    def randomised_maps(self) -> Iterator[tuple[str, str, Array]]:
        """The kind of test, the layer and the map (Adebayo et al. 2018). The cascade ends at an untrained network."""
        layers = ["head", *layer_names(self.probes[0].network.plan)]
        for count, layer in enumerate(layers, 1):
            alone = self._randomised([layer])
            cascade = self._randomised(layers[:count]) if count > 1 else alone
            yield "independent", layer, alone
            yield "cumulative", layer, cascade
        yield "model", "all", cascade

    def deletion_curves(self) -> dict[str, Array]:
        """The set's mean probability with nothing deleted, then at each step of DELETED, by the map that ranks."""
        rng = np.random.default_rng(self.seed)
        shifts = rng.integers(self.heat.shape, size=(_SHIFTS, 3))
        rivals = {
            "heat_map": [self.heat],
            "shifted": [np.roll(self.heat, shift, (0, 1, 2)) for shift in shifts],
            "random": [rng.random(self.heat.shape)],
            "logit": [self.logit_map],
        }
        return {name: np.mean([self.deletion_curve(one) for one in maps], 0) for name, maps in rivals.items()}

    def deletion_curve(self, heat: Array) -> Array:
        """A deleted voxel is 0 in every input: an image's mean, and outside the gland for the guide and the prior."""
        shuffled = np.random.default_rng(self.seed).permutation(heat.size)  # Ties must not go in reading order.
        hottest = shuffled[np.argsort(-heat.ravel()[shuffled], kind="stable")]
        explained_voxels = sum(part.volume_ml for part in self.parts.values()) / self.grid.voxel_ml
        kept, scores = np.ones(heat.shape, np.float32), [self._score(self._log_odds)]
        for share in DELETED:
            kept.flat[hottest[: int(np.ceil(share * explained_voxels))]] = 0
            scores.append(self._score([probe.log_odds(probe.run.inputs * kept) for probe in self.probes]))
        return np.array(scores)

    @cached_property
    def _log_odds(self) -> list[Array]:
        return [probe.log_odds(probe.run.inputs) for probe in self.probes]

    @cached_property
    def _weights(self) -> Array:
        return voxel_weights(self.parts, self.grid).sum(0)

    def _score(self, log_odds: Sequence[Array]) -> float:
        return float(np.mean([(special.expit(member) * self._weights).sum() for member in log_odds]))

    def _heat(self, probes: Sequence[Probe]) -> Array:
        return replace(self.hook, input_shares=False).heat_map(probes, self.parts, self.grid).volume.array

    def _randomised(self, layers: Sequence[str]) -> Array:
        first = self.seed * len(self.probes)
        return self._heat([probe.randomised(layers, seed) for seed, probe in enumerate(self.probes, first)])

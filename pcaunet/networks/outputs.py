"""What a network's output channels mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcaunet.plan import ClassName

# Rare classes start unlikely, so the first steps are not spent on unlearning them (Lin et al. 2017).
_STARTING_LOGITS = {"gland": -1.5, "lesion": -4.0}


@dataclass(frozen=True)
class Outputs:
    """Sigmoids have a channel for each class. A softmax has background first, and its gland excludes lesions."""

    classes: tuple[ClassName, ...]
    softmax: bool = False

    @property
    def count(self) -> int:
        return len(self.classes) + self.softmax

    def channel(self, name: ClassName) -> int:
        """Where a class's raw score is."""
        return self.classes.index(name) + self.softmax

    def starting_logits(self) -> Tensor:
        return torch.tensor([0.0] * self.softmax + [_STARTING_LOGITS.get(name, 0.0) for name in self.classes])

    def log_odds(self, logits: Tensor) -> Tensor:
        """One channel for each class. The gland includes its lesions; a zone's odds are against the other zone."""
        if self.softmax:
            if len(self.classes) == 1:
                return logits[:, 1:] - logits[:, :1]
            background, gland, lesion = logits.unbind(1)
            return torch.stack([gland.logaddexp(lesion) - background, lesion - gland.logaddexp(background)], 1)
        if "pz" not in self.classes:
            return logits
        gland, pz, tz, *lesion_if_any = logits.unbind(1)
        return torch.stack([gland, pz - tz, tz - pz, *lesion_if_any], 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """One channel for each class. The two zones add up to the gland."""
        probabilities = self.log_odds(logits).sigmoid()
        if "pz" in self.classes:
            gland, zones, rest = probabilities[:, :1], probabilities[:, 1:3], probabilities[:, 3:]
            return torch.cat([gland, zones * gland, rest], 1)
        return probabilities

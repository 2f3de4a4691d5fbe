"""Losses that leave out what a case does not label."""

import torch
from torch import Tensor
from torch.nn import functional

from pcaunet.networks.outputs import Outputs
from pcaunet.plan import LossPlan

_VOXELS = (0, 2, 3, 4)
_TINY = 1e-6


def focal_loss(log_odds: Tensor, targets: Tensor, alpha: float, gamma: float) -> Tensor:
    """For each voxel: −α (1 − p)^γ log p on the class, −(1 − α) p^γ log(1 − p) off it (Lin et al. 2017)."""
    log_p, log_q = functional.logsigmoid(log_odds), functional.logsigmoid(-log_odds)
    on, off = targets * (gamma * log_q).exp() * log_p, (1 - targets) * (gamma * log_p).exp() * log_q
    return -(alpha * on + (1 - alpha) * off)


def soft_dice(probabilities: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """For each class, over the whole batch, so that a patch without the class is no special case."""
    probabilities = probabilities * known
    return (2 * (probabilities * targets).sum(_VOXELS) + 1) / ((probabilities + targets * known).sum(_VOXELS) + 1)


def _softmax_cross_entropy(logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """Over background, gland and lesion. Where a label is unknown, every class that it allows counts as right."""
    (gland, lesion), (gland_unknown, lesion_unknown) = (targets > 0.5).unbind(1), (known < 0.5).unbind(1)
    benign = ~lesion | lesion_unknown
    allowed = torch.stack(
        [
            benign & (~gland | gland_unknown),
            benign & (gland | gland_unknown),
            torch.where(lesion_unknown, gland | gland_unknown, lesion),
        ],
        1,
    )
    losses = logits.logsumexp(1) - logits.masked_fill(~allowed, -torch.inf).logsumexp(1)
    return losses.sum() / (known.amax(1).sum() + _TINY)


def loss_and_dice(
    plan: LossPlan, outputs: Outputs, logits: Tensor, targets: Tensor, known: Tensor
) -> tuple[Tensor, Tensor]:
    """`targets` and `known` have one channel for each class. The Dice is NaN for a class that the batch lacks."""
    log_odds = outputs.log_odds(logits)
    if outputs.count == 3 and outputs.softmax and plan.kind == "cross_entropy":
        loss = _softmax_cross_entropy(logits, targets, known)
    else:
        if plan.kind == "focal":
            losses = focal_loss(log_odds, targets, plan.focal_alpha, plan.focal_gamma)
        else:
            losses = functional.binary_cross_entropy_with_logits(log_odds, targets, reduction="none")
        per_class = (losses * known).sum(_VOXELS) / (known.sum(_VOXELS) + _TINY)
        loss = per_class @ _class_weights(outputs, 1.0, plan.lesion_weight, logits)
    dice = soft_dice(log_odds.sigmoid(), targets, known)
    present = (targets * known).sum(_VOXELS) > 0
    dice_weights = _class_weights(outputs, plan.dice_weight, plan.lesion_dice_weight, logits)
    return loss + ((1 - dice) * present) @ dice_weights, dice.detach().masked_fill(~present, torch.nan)


def _class_weights(outputs: Outputs, anatomy: float, lesion: float, like: Tensor) -> Tensor:
    # The two zones mirror each other, so together they count once.
    weights = {"gland": anatomy, "pz": anatomy / 2, "tz": anatomy / 2, "lesion": lesion}
    return like.new_tensor([weights[name] for name in outputs.classes])

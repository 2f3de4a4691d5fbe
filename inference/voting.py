"""From the members' probabilities to one answer, on a box of the T2W's grid."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from pcaunet.geometry import Array, Grid, Volume
from pcaunet.inference.hooks import MemberRun
from pcaunet.plan import CLASSES
from pcaunet.scan import PZ, TZ

Vote = dict[str, Volume]
"""One member's probabilities by class, on its crop."""


def member_vote(run: MemberRun, located: Volume | None) -> Vote:
    """The locator has a say in the gland, since it alone has seen the whole of it in training."""
    vote: Vote = {
        name: Volume(array, run.grid) for name, array in zip(run.plan.classes, run.probabilities, strict=True)
    }
    if located is None or run.plan.locator is None:
        return vote
    if "gland" not in vote:
        return vote | {"gland": located}
    share = run.plan.locator.vote
    return vote | {
        "gland": Volume((1 - share) * vote["gland"].array + share * located.resampled(run.grid).array, run.grid)
    }


def pool(votes: Sequence[Vote], grid: Grid) -> tuple[dict[str, Volume], Volume]:
    """Each class's mean over the members that have it, and the uncertainty of the lesion, or else of the gland."""
    means: dict[str, Volume] = {}
    uncertainty = np.zeros(grid.shape_zyx, np.float32)
    for name in CLASSES:
        members = [vote[name] for vote in votes if name in vote]
        if not members:
            continue
        # Members of one model share a crop, so pool there and enlarge once.
        shared = members[0].grid if all(member.grid == members[0].grid for member in members) else grid
        stack = np.stack([member.resampled(shared).array for member in members])
        means[name] = Volume(stack.mean(0).clip(0, 1), shared).resampled(grid)
        if name == ("lesion" if any("lesion" in vote for vote in votes) else "gland"):
            uncertainty = Volume(_uncertainty(stack.clip(0, 1)), shared).resampled(grid).array
    if "pz" in means:
        pz_share = means["pz"].array / np.maximum(means["pz"].array + means["tz"].array, 1e-12)
        means["pz"], means["tz"] = (Volume(means["gland"].array * share, grid) for share in (pz_share, 1 - pz_share))
    return means, Volume(uncertainty, grid)


def _uncertainty(stack: Array) -> Array:
    """From 0 to 1: twice the members' standard deviation, or one member's entropy in bits."""
    if len(stack) > 1:
        return 2 * stack.std(0)
    return (special.entr(stack[0]) + special.entr(1 - stack[0])) / np.float32(np.log(2))


def gland_mask(probability: Volume, threshold: float) -> Volume:
    """A prostate is one piece, with no holes."""
    mask = np.zeros(probability.grid.shape_zyx, np.uint8)
    above = probability.with_array(probability.array >= threshold)
    if box := above.bounding_box():
        pieces, _ = ndimage.label(above.cropped(box).array)
        largest = pieces == np.bincount(pieces.ravel())[1:].argmax() + 1
        outside, _ = ndimage.label(np.pad(~largest, 1, constant_values=True))
        probability.with_array(mask).cropped(box).array[...] = (outside != outside[0, 0, 0])[1:-1, 1:-1, 1:-1]
    return probability.with_array(mask)


def zone_mask(gland: Volume, pz: Volume, tz: Volume) -> Volume:
    return gland.with_array(np.where(pz.array > tz.array, np.uint8(PZ), np.uint8(TZ)) * gland.array)


def lowest_agreement(votes: Sequence[Vote]) -> float | None:
    glands = [vote["gland"] for vote in votes if "gland" in vote]
    if len(glands) < 2:
        return None
    stack = np.stack([gland.resampled(glands[0].grid).array for gland in glands])
    together = stack.mean(0) >= 0.5
    return min(2 * int((own & together).sum()) / max(int(own.sum() + together.sum()), 1) for own in stack >= 0.5)

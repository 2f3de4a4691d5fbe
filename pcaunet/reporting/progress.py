"""The plot of loss and Dice that follows a fold's training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from pcaunet.files import atomic


class Epoch(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def loss(self) -> float: ...
    @property
    def dice(self) -> Mapping[str, float]: ...


def save_progress_plot(stages: Mapping[str, Sequence[Epoch]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 4.5 * len(stages), 6))
    figure.subplots_adjust(left=0.8 / figure.get_figwidth(), right=0.98, bottom=0.09, top=0.89, hspace=0.08)
    figure.suptitle(title)
    columns = figure.subplots(2, len(stages), sharex="col", squeeze=False).T
    for (name, epochs), (loss_axes, dice_axes) in zip(stages.items(), columns, strict=True):
        loss_axes.plot([epoch.step for epoch in epochs], [epoch.loss for epoch in epochs], ".-", color="0.2")
        loss_axes.set(title=name, ylabel="Loss", ylim=(0, None))
        for label in dict.fromkeys(label for epoch in epochs for label in epoch.dice):
            steps, scores = zip(
                *((epoch.step, epoch.dice[label]) for epoch in epochs if label in epoch.dice), strict=True
            )
            dice_axes.plot(steps, scores, ".-", label=label)
        dice_axes.set(xlabel="Step", ylabel="Soft Dice on training patches", ylim=(0, 1))
        if dice_axes.lines:
            dice_axes.legend(loc="lower right")
        for axes in (loss_axes, dice_axes):
            axes.grid(alpha=0.3)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)

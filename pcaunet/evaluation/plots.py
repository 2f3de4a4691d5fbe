"""ROC, precision-recall and FROC plots with their 95% bootstrap bands."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcaunet.evaluation.curves import CURVE_AXES
from pcaunet.evaluation.figures import defined_resamples
from pcaunet.files import atomic

if TYPE_CHECKING:
    from pcaunet.evaluation.scoring import Evaluation

Curve = Literal["roc", "pr", "froc"]
_LOOKS: dict[Curve, tuple[str, str, str, str]] = {
    "roc": ("auroc", "AUROC", "1 − specificity", "Case sensitivity"),
    "pr": ("ap", "AP", "Lesion sensitivity", "Precision"),
    "froc": ("pauc", "pAUC", "False positives per case", "Lesion sensitivity"),
}


def draw_curves(axes: Axes, curve: Curve, runs: Mapping[str, "Evaluation"], group: str = "detection") -> None:
    """Draws each named run on the axes. A run whose curve is undefined is left out."""
    area, area_name, x_label, y_label = _LOOKS[curve]
    x = CURVE_AXES[curve]
    for name, run in runs.items():
        if group not in run.samples or (figure := run.figures[group][area])["value"] is None:
            continue
        samples = run.samples[group][curve]
        spread = "" if figure["low"] is None else f" ({figure['low']:.3f}–{figure['high']:.3f})"
        label = f"{name}{': ' * bool(name)}{area_name} {figure['value']:.3f}{spread}"
        (line,) = axes.plot(x, samples[0], label=label.replace("$", r"\$"))
        if len(resamples := defined_resamples(samples)):
            band = np.percentile(resamples, [2.5, 97.5], axis=0)
            axes.fill_between(x, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    if curve == "froc":
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    limits = (x[0], x[-1]) if curve == "froc" else (-0.01, 1.01)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=limits, ylim=(-0.01, 1.01))
    axes.grid(alpha=0.3, visible=True)
    if axes.lines:
        axes.legend(loc="lower left" if curve == "pr" else "lower right", fontsize="small")


def save_figure(figure: Figure, path: Path | str, runs: Iterable["Evaluation"]) -> None:
    """With the runs' caveats above it, since a picture travels alone."""
    if caveats := "\n".join(dict.fromkeys(caveat for run in runs for caveat in run.caveats)):
        figure.suptitle(caveats, color="firebrick", fontsize="small")
    with atomic(Path(path)) as partial:
        figure.savefig(partial, dpi=150, metadata={"Description": caveats})


def save_plots(evaluation: "Evaluation", folder: Path) -> None:
    runs = {"this run": evaluation, "other run": evaluation.against} if evaluation.against else {"": evaluation}
    for curve in _LOOKS:
        figure = Figure((5.6, 4.8), layout="constrained")
        axes = figure.subplots()
        for group in evaluation.samples:
            kind, _, reference = group.partition(":")
            if kind == "detection":
                named = {", ".join(filter(None, (name, reference))): run for name, run in runs.items()}
                draw_curves(axes, curve, named, group)
        if axes.lines:
            save_figure(figure, folder / f"{curve}.png", [evaluation])

"""The pictures of pcaunet_explain."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcaunet.evaluation.heat_maps import Explanation, min_max
from pcaunet.files import atomic
from pcaunet.geometry import Array
from pcaunet.reporting.pictures import COLOURS, display_range, grey

SIMILARITIES = {"ssim": "SSIM", "ssim_hot": "SSIM where hot", "mutual_information": "Mutual information, bits"}
SERIES_TITLES = {
    "heat_map": "Heat map",
    "shifted": "Same map, shifted",
    "random": "Random map",
    "logit": "Logit only",
    "cumulative": "Cumulative",
    "independent": "One at a time",
}
_OUTLINE_COLOURS = {"predicted": COLOURS["gland"], "reference": COLOURS["pz"]}


def case_folder(output: Path, case_id: str) -> Path:
    return output / "cases" / case_id


def save_strip(
    path: Path, t2w: Array, outlines: Mapping[str, Array], heat: Array, logits: Array, cascade: Mapping[str, Array]
) -> None:
    """The slice of the map's peak: the outlines, the map, the logit, and three stages of the cascade."""
    peak_zyx = np.unravel_index((heat if heat.any() else outlines["predicted"]).argmax(), heat.shape)
    z = peak_zyx[0]
    first, middle, last = (list(cascade)[at] for at in (0, len(cascade) // 2, -1))
    panels = {
        "T2W": None,
        "Heat map": heat,
        "Rectified logit": np.maximum(logits, 0),
        "Head randomised": cascade[first],
        f"Down to {middle}": cascade[middle],
        "Untrained": cascade[last],
    }
    figure = Figure((12, 2.25), facecolor="white")
    places = {"left": 0, "right": 1, "bottom": 0, "top": 0.89, "wspace": 0.02}
    backdrop = grey(t2w[z], *display_range(t2w))
    for axes, (title, shown) in zip(figure.subplots(1, len(panels), gridspec_kw=places), panels.items(), strict=True):
        axes.imshow(backdrop, "gray", vmin=0, vmax=255)
        if shown is not None:
            values = min_max(shown)[z]
            axes.imshow(values, "inferno", vmin=0, vmax=1, alpha=0.85 * np.sqrt(values))
        for name, mask in outlines.items():
            if mask[z].any() and (shown is None or name == "predicted"):
                axes.contour(mask[z], [0.5], colors=_OUTLINE_COLOURS[name], linewidths=0.7)
        axes.set_title(title, fontsize=10, y=1, pad=4)
        axes.set_axis_off()
    with atomic(path) as partial:
        figure.savefig(partial, dpi=105)


def save_plots(path: Path, explanation: Explanation, class_name: str) -> None:
    """With the caveats above them, since a picture travels alone."""
    tests = explanation.figures[class_name]
    figure = Figure((12.6, 6.8), layout="constrained")
    figure.suptitle(" ".join([f"Heat maps of the class {class_name}.", *explanation.caveats]), fontsize="medium")
    top, bottom = figure.subfigures(2, squeeze=False).flat
    iou, deletion = top.subplots(1, 2)
    _draw(iou, tests.get("iou", {}), "δ", "IoU with the reference", "No reference")
    for line, masks in zip(list(iou.lines), tests.get("mask_iou", {}).values(), strict=True):
        iou.axhline(masks["predicted"]["value"], color=line.get_color(), linestyle=":")
    iou.set_title("Localisation (dotted: the predicted mask)", fontsize="medium")
    _draw(deletion, tests.get("deletion", {}), "Deleted, as a share of the explained volume", "Mean probability")
    deletion.set_title("Deletion", fontsize="medium")
    for axes, (measure, title) in zip(bottom.subplots(1, 3), SIMILARITIES.items(), strict=True):
        cascades = {kind: steps for kind, steps in tests.get(measure, {}).items() if kind != "model"}
        _draw(axes, cascades, "Randomised layer", title, named_steps=True)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)


def _draw(
    axes: Axes,
    series: Mapping[str, Mapping[str, Any]],
    x_label: str,
    y_label: str,
    absent: str = "Nothing was predicted",
    named_steps: bool = False,
) -> None:
    for name, steps in series.items():
        x = list(range(len(steps))) if named_steps else list(map(float, steps))
        value, low, high = (np.array([step[key] for step in steps.values()], float) for key in ("value", "low", "high"))
        (line,) = axes.plot(x, value, ".-", label=SERIES_TITLES.get(name, name).replace("$", r"\$"))
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        if named_steps:
            axes.set_xticks(x, list(steps), rotation=45, ha="right", fontsize="small")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.grid(alpha=0.3, visible=True)
    if series:
        axes.legend(fontsize="small")
    else:
        axes.text(0.5, 0.5, absent, ha="center", transform=axes.transAxes)

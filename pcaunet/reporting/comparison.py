"""Saha's Table 1 and Figure 2: networks by priors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pcaunet.evaluation.plots import draw_curves, save_figure
from pcaunet.evaluation.scoring import Evaluation
from pcaunet.files import write_text
from pcaunet.tables import write_table

Results = Mapping[tuple[str, str], Evaluation]
"""By network and prior."""

_TITLES = {"unet": "U-Net", "seresnet": "U-SEResNet", "unetpp": "UNet++", "attention": "Attention U-Net"}


def write_comparison(results: Results, folder: Path) -> str:
    """Writes table.csv, table.md and froc.png, and returns the text of table.md."""
    networks, priors = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    rows = [
        {"network": network, "prior": prior, "notes": " ".join(result.caveats)}
        | {
            f"{name}_{part}".removesuffix("_value"): value
            for name in ("auroc", "ap", "pauc")
            for part, value in _figure(result, name).items()
        }
        for (network, prior), result in results.items()
    ]
    write_table(folder / "table.csv", rows, list(rows[0]))

    figure = Figure(figsize=(4.5 * len(networks), 4.4), layout="constrained")
    for network, axes in zip(networks, figure.subplots(1, len(networks), squeeze=False)[0], strict=True):
        draw_curves(axes, "froc", {prior: results[network, prior] for prior in priors})
        axes.set_title(_TITLES[network])
    save_figure(figure, folder / "froc.png", results.values())

    lines = [*dict.fromkeys(caveat for result in results.values() for caveat in result.caveats)]
    lines += ["Patient AUROC ± twice the bootstrap standard deviation, by prior.", ""]
    table = [["Network", *priors], ["---"] * (len(priors) + 1)]
    table += [[_TITLES[network], *(_cell(results[network, prior]) for prior in priors)] for network in networks]
    text = "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in table)])
    write_text(folder / "table.md", text + "\n")
    return text


def _figure(result: Evaluation, name: str) -> dict[str, Any]:
    return result.figures.get("detection", {}).get(name, dict.fromkeys(("value", "low", "high", "two_sd")))


def _cell(result: Evaluation) -> str:
    auroc = _figure(result, "auroc")
    return "undefined" if auroc["two_sd"] is None else f"{auroc['value']:.3f} ± {auroc['two_sd']:.3f}"

"""The main figures as lines for a terminal or a log."""

from typing import Any

from pcaunet.evaluation.scoring import Evaluation

_SHOWN = {
    "dice": "Dice",
    "hd95_mm": "HD95, mm",
    "surface_distance_mm": "surface distance, mm",
    "volume_error_ml": "volume error, mL",
    "auroc": "AUROC",
    "ap": "AP",
    "pauc": "pAUC (of 9.9)",
    "score": "PI-CAI score",
}


def summary_lines(result: Evaluation) -> list[str]:
    metrics = result.metrics
    rows = [["", "this run", "other run", "difference"]] if result.against else []
    for group, named in result.figures.items():
        for name, figure in named.items():
            if (title := _SHOWN.get(group)) or name in _SHOWN:
                row = [f"{name} {title}" if title else f"{group} {_SHOWN[name]}", _shown(figure)]
                if gap := metrics.get("difference", {}).get(group, {}).get(name):
                    row += [_shown(metrics["against"][group][name]), _shown(gap)]
                rows.append(row)
    width = max((len(row[0]) for row in rows), default=0)
    return [
        f"{metrics['cases']} cases of {metrics['patients']} patients, with 95% intervals:",
        *(f"  {title:{width}}  {'  '.join(f'{cell:28}' for cell in cells)}".rstrip() for title, *cells in rows),
        *metrics["notes"],
    ]


def _shown(figure: dict[str, Any]) -> str:
    if figure["value"] is None:
        return "undefined on these cases"
    spread = "" if figure["low"] is None else f" ({figure['low']:.3f} to {figure['high']:.3f})"
    return f"{figure['value']:.3f}{spread}" + ("" if figure.get("p") is None else f", p = {figure['p']:.3f}")

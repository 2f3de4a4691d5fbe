"""The report of pcaunet_explain, as a page and as a few lines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcaunet.evaluation.heat_maps import Explanation
from pcaunet.plan import CLASSES
from pcaunet.reporting.explanation_plots import SERIES_TITLES, SIMILARITIES, case_folder, save_plots
from pcaunet.reporting.pages import data_uri, write_page
from pcaunet.reporting.vocabulary import CHANNEL_TITLES, CLASS_TITLES

_PICTURED_CASES = 12
_LEAST_PEAKS_INSIDE = 0.9
_MOST_UNTRAINED_SSIM = 0.5


def write_explanation_page(folder: Path, explanation: Explanation) -> None:
    sections = []
    for name in CLASSES:
        plots = folder / f"plots_{name}.png"
        if (tests := explanation.figures.get(name)) is None:
            plots.unlink(missing_ok=True)
            continue
        save_plots(plots, explanation, name)
        strips = {one.case_id: case_folder(folder, one.case_id) / f"gradcam_{name}.png" for one in explanation.cases}
        drawn = [case_id for case_id, path in strips.items() if path.exists()]
        sections.append(
            {
                "title": CLASS_TITLES[name],
                "tests": tests,
                "verdicts": verdicts(tests),
                "best_deltas": _best_deltas(tests),
                "plots": data_uri(plots.read_bytes()),
                "strips": {case_id: data_uri(strips[case_id].read_bytes()) for case_id in drawn[:_PICTURED_CASES]},
                "more_strips": len(drawn[_PICTURED_CASES:]),
            }
        )
    write_page(
        folder / "report.html",
        "explanation.html",
        explanation=explanation,
        sections=sections,
        similarities=SIMILARITIES,
        titles=SERIES_TITLES | CHANNEL_TITLES | {"guide": "Located gland", "prior": "Prior"},
    )


def verdicts(tests: Mapping[str, Any]) -> list[tuple[bool, str]]:
    """Whether each of one class's checks passed, and what it found."""
    if "peak" not in tests:
        return []
    peak, untrained = tests["peak"]["predicted"]["inside"], tests["ssim_hot"]["model"]["all"]["value"]
    lost = {name: steps["mean"]["value"] for name, steps in tests["score_lost"].items()}
    lead = tests["score_lost"]["shifted"]["lead"]
    return [
        (
            peak["value"] >= _LEAST_PEAKS_INSIDE,
            f"The peak is in the explained structure in {peak['value'] * peak['cases']:.0f} of {peak['cases']} cases.",
        ),
        (untrained < _MOST_UNTRAINED_SSIM, f"An untrained network's map has an SSIM of {untrained:.2f} where hot."),
        (
            (lead["value"] if lead["low"] is None else lead["low"]) > 0,
            f"Deleting the hottest voxels costs {lost['heat_map']:.2f} of probability: "
            f"shifted {lost['shifted']:.2f}, random {lost['random']:.2f}, logit only {lost['logit']:.2f}.",
        ),
    ]


def summary_lines(explanation: Explanation) -> list[str]:
    lines = list(explanation.caveats)
    for name, tests in explanation.figures.items():
        lines += [f"{name}: {'passed' if passed else 'FAILED'}. {found}" for passed, found in verdicts(tests)]
        lines += [
            f"{name}: IoU with {reference} is {tests['iou'][reference][delta]['value']:.2f} at its best δ, {delta}."
            for reference, delta in _best_deltas(tests).items()
        ]
    if not any(map(verdicts, explanation.figures.values())):
        lines.append("Nothing was predicted in any case, so no heat map was tested.")
    return lines


def _best_deltas(tests: Mapping[str, Any]) -> dict[str, str]:
    curves = tests.get("iou", {})
    return {name: max(steps.items(), key=lambda step: step[1]["value"])[0] for name, steps in curves.items()}

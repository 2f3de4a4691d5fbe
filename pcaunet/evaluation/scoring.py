"""Scoring in memory: `score_case` or `score_failure` for each case, then `summarise` for the set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pcaunet.errors import PcaunetError
from pcaunet.evaluation.case_score import CaseScore, score_case, score_failure
from pcaunet.evaluation.figures import (
    OVERLAP_FIGURES,
    Samples,
    detection_group,
    difference,
    interval,
    predicted_classes,
    resample_patients,
    sample_figures,
)
from pcaunet.files import write_json
from pcaunet.tables import write_table

__all__ = ["CaseScore", "Evaluation", "score_case", "score_failure", "summarise"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    scores: tuple[CaseScore, ...]
    """In the order of their ids."""
    bootstraps: int
    seed: int
    against: "Evaluation | None" = None
    warnings: tuple[str, ...] = ()

    @cached_property
    def samples(self) -> Samples:
        weights = resample_patients([score.patient for score in self.scores], self.bootstraps, self.seed)
        return sample_figures(self.scores, weights)

    @property
    def failures(self) -> dict[str, str]:
        return {score.case_id: score.failure for score in self.scores if score.failure is not None}

    @property
    def simulated(self) -> bool:
        return any(score.simulated for score in self.scores)

    @property
    def seen_in_training(self) -> list[str]:
        return [score.case_id for score in self.scores if score.seen_in_training]

    @property
    def caveats(self) -> list[str]:
        """What must stand beside the figures wherever they are shown."""
        total, seen, failed = len(self.scores), len(self.seen_in_training), len(self.failures)
        caveats = ["SIMULATED data or model: this says nothing about real patients."] * self.simulated
        caveats += [f"NOT HELD OUT: {seen} of {total} cases were seen in training."] * bool(seen)
        caveats += [f"{failed} of {total} cases failed, and count against the result."] * bool(failed)
        others = self.against.caveats if self.against else []
        return caveats + [f"The other run: {caveat}" for caveat in others if caveat not in caveats]

    @cached_property
    def figures(self) -> dict[str, dict[str, dict[str, Any]]]:
        """As figures["dice"]["gland"]["value"], with "low", "high" and "two_sd". None where undefined."""
        return {
            group: {name: interval(samples) for name, samples in named.items() if samples.ndim == 1}
            for group, named in self.samples.items()
        }

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json: the figures, and what they rest on."""
        metrics = {
            "format_version": 1,
            "simulated": self.simulated,
            "held_out": not self.seen_in_training,
            "notes": [*self.caveats, *self.warnings],
            "cases": len(self.scores),
            "patients": len({score.patient for score in self.scores}),
            "bootstraps": self.bootstraps,
            **self.figures,
            "counts": self._counts(),
            "failed": self.failures,
            "seen_in_training": self.seen_in_training,
        }
        if self.seen_in_training and (unseen := tuple(score for score in self.scores if not score.seen_in_training)):
            metrics["held_out_only"] = {"cases": len(unseen), **replace(self, scores=unseen).figures}
        if self.against:
            metrics |= {"against": self.against.metrics, "difference": self.difference_from(self.against)}
        return metrics

    def difference_from(self, other: "Evaluation") -> dict[str, dict[str, dict[str, Any]]]:
        """This run minus the other, on the same resamples, for the figures that both have."""
        ours, theirs = ([(score.case_id, score.patient) for score in run.scores] for run in (self, other))
        if ours != theirs or (self.bootstraps, self.seed) != (other.bootstraps, other.seed):
            raise PcaunetError("a paired comparison needs the same cases and resamples. Score both on one cohort.")
        return {
            group: {
                name: difference(self.samples[group][name], other.samples[group][name])
                for name in named
                if name in other.figures[group]
            }
            for group, named in self.figures.items()
            if group in other.figures
        }

    def save(self, folder: Path, *, plots: bool = True) -> None:
        """Writes metrics.json, case_metrics.csv and, where there is detection, the plots."""
        folder = Path(folder)
        classes = predicted_classes(self.scores)
        rows = [_case_row(score, classes) for score in self.scores]
        write_table(folder / "case_metrics.csv", rows, list({column: None for row in rows for column in row}))
        for curve in ("roc", "pr", "froc"):  # An earlier evaluation's plots must not pass for this one's.
            (folder / f"{curve}.png").unlink(missing_ok=True)
        if plots and any(group.startswith("detection") for group in self.samples):
            from pcaunet.evaluation.plots import save_plots

            save_plots(self, folder)
        write_json(folder / "metrics.json", self.metrics)

    def _counts(self) -> dict[str, Any]:
        with_class = Counter(name for score in self.scores for name in score.overlaps)
        counts: dict[str, Any] = {"overlap": {name: with_class[name] for name in predicted_classes(self.scores)}}
        for reference in sorted({reference for score in self.scores for reference in score.positive}):
            if (group := detection_group(reference)) in self.samples:
                status = Counter(score.positive.get(reference) for score in self.scores)
                matches = [score.matches[reference] for score in self.scores if reference in score.matches]
                counts[group] = {
                    "positive_cases": status[True],
                    "negative_cases": status[False],
                    "outlined_cases": len(matches),
                    "lesions": sum(own.lesion_count for own in matches),
                    "hits": sum(len(own.hits) for own in matches),
                    "false_positives": sum(len(own.false_positives) for own in matches),
                }
        return counts


def summarise(
    scores: Sequence[CaseScore], *, bootstraps: int = 1000, seed: int = 0, warnings: Sequence[str] = ()
) -> Evaluation:
    """With `bootstraps=0` the figures have values only, at once."""
    if not scores:
        raise PcaunetError("there is no case to evaluate. Give a cohort that has labels.")
    if repeated := [case_id for case_id, count in Counter(score.case_id for score in scores).items() if count > 1]:
        raise PcaunetError(f"case {repeated[0]} is scored more than once. Give each case one prediction.")
    ordered = tuple(sorted(scores, key=lambda score: score.case_id))
    return Evaluation(scores=ordered, bootstraps=bootstraps, seed=seed, warnings=tuple(warnings))


def _case_row(score: CaseScore, classes: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "case_id": score.case_id,
        "status": "ok" if score.failure is None else "failed",
        "message": score.failure,
        "warnings": "; ".join(score.warnings),
        "simulated": score.simulated,
        "seen_in_training": score.seen_in_training,
    }
    for name in classes:
        for figure in (*OVERLAP_FIGURES, "reference_ml", "predicted_ml"):
            row[f"{name}_{figure}"] = getattr(score.overlaps.get(name), figure, None)
    if score.case_score is not None:
        row["case_score"] = score.case_score
    row |= {f"{name}_positive": int(positive) for name, positive in score.positive.items()}
    for name, matches in score.matches.items():
        row[f"{name}_hits"], row[f"{name}_misses"] = len(matches.hits), matches.misses
        row[f"{name}_false_positives"] = len(matches.false_positives)
    return row

"""Out-of-fold validation of the whole cascade, through the predictor and from the cases' own files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from pcaunet.cohort.case import Case
from pcaunet.cohort.labels import read_labels
from pcaunet.documents import Document
from pcaunet.errors import CaseError
from pcaunet.evaluation.calibration import fit_calibration
from pcaunet.evaluation.scoring import CaseScore, Evaluation, score_case, score_failure, summarise
from pcaunet.files import content_hash
from pcaunet.inference.predictor import Predictor
from pcaunet.model import Model
from pcaunet.parallel import in_threads
from pcaunet.preprocessing.cache import input_key, with_lesion_values
from pcaunet.scan import Labels, Scan
from pcaunet.training.fold import FoldJob


class FoldScores(Document):
    format_version: Literal[1] = 1
    key: str
    scores: tuple[CaseScore, ...]


def validate_fold(job: FoldJob, model: Model, cases: Mapping[str, Case], device: str) -> tuple[CaseScore, ...]:
    """With this fold's member alone. The scores are stored, and made again only when something has changed."""
    members = tuple(member for member in model.members if member.record.fold == job.name)
    model = replace(model, members=members, calibration=None)
    held_out = [with_lesion_values(cases[case_id], model.plan.lesion_values) for case_id in job.validation]
    key, path = content_hash([model.identity, [input_key(case) for case in held_out]]), job.folder / "validation.json"
    if path.exists() and (stored := FoldScores.load(path)).key == key:
        return stored.scores
    scores = score_cases(Predictor(model, device=device), held_out, f"fold {job.name}, validation")
    FoldScores(key=key, scores=scores).save(path)
    return scores


def score_cases(predictor: Predictor, cases: Sequence[Case], description: str) -> tuple[CaseScore, ...]:
    def load(case: Case) -> tuple[Case, Scan, Labels]:
        scan = predictor.load(case)
        return case, scan, read_labels(case, scan.t2w.grid)

    return tuple(_score(predictor, *loaded) for loaded in in_threads(load, cases, description))


def _score(predictor: Predictor, case: Case, scan: Scan, labels: Labels) -> CaseScore:
    simulated = case.simulated or any(model.simulated for model in predictor.models)
    try:
        prediction = predictor.predict(scan)
    except CaseError as error:
        return score_failure(case.case_id, case.patient, labels, case.cspca, str(error), simulated=simulated)
    volumes = {"gland": prediction.gland, "zones": prediction.zones}
    if detection := prediction.detection:
        volumes |= {"lesions": detection.lesions, "detection_map": detection.detection_map}
    placed = {name: prediction.on_t2w(volume) for name, volume in volumes.items() if volume}
    seen = predictor.has_seen(scan)
    return score_case(
        case.case_id, case.patient, labels, case.cspca, **placed, simulated=simulated, seen_in_training=seen
    )


def validate_run(jobs: Sequence[FoldJob], cases: Mapping[str, Case], device: str) -> Evaluation | None:
    """Pools the folds that are trained, and calibrates lesion scores on them."""
    run = jobs[0].run
    model = Model.load(run.model)
    trained = {member.record.fold for member in model.members}
    validated = [job for job in jobs if job.validation and job.name in trained]
    scores = [score for job in validated for score in validate_fold(job, model, cases, device)]
    held_out = [score for score in scores if not score.seen_in_training]
    if calibration := fit_calibration(held_out, tuple(job.name for job in validated)):
        calibration.save(run.model / "calibration.json")
    else:
        (run.model / "calibration.json").unlink(missing_ok=True)
    if not scores:
        return None
    evaluation = summarise(scores)
    evaluation.save(run.validation)
    return evaluation

"""Out-of-fold validation of the whole cascade, through the predictor and from the cases' own files."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pcaunet.cohort.case import Case
from pcaunet.cohort.labels import read_labels
from pcaunet.documents import Document
from pcaunet.errors import CaseError
from pcaunet.evaluation.calibration import fit_calibration
from pcaunet.evaluation.scoring import CaseScore, Evaluation, score_case, score_failure, summarise
from pcaunet.files import content_hash
from pcaunet.inference.predictor import Predictor
from pcaunet.model import Card, Model
from pcaunet.parallel import in_threads
from pcaunet.preprocessing.cache import input_key, with_lesion_values
from pcaunet.scan import Labels, Scan
from pcaunet.training.fold import FoldJob


class FoldScores(Document):
    format_version: Literal[1] = 1
    key: str
    scores: tuple[CaseScore, ...]


def validate_fold(job: FoldJob, cases: Mapping[str, Case], device: str) -> tuple[CaseScore, ...]:
    """With this fold's member alone. The scores are stored, and made again only when something has changed."""
    if not job.validation or (member := job.member()) is None:
        return ()
    model = Model(job.plan, Card.load(job.run.model / "card.json"), (member,))
    held_out = [with_lesion_values(cases[case_id], model.plan.lesion_values) for case_id in job.validation]
    key, path = (
        content_hash([job.plan.model_dump(), member.record.weights_hash, [input_key(case) for case in held_out]]),
        job.folder / "validation.json",
    )
    if (stored := FoldScores.load_if_whole(path)) and stored.key == key:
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
    simulated = case.simulated or predictor.simulated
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
    by_fold = {job.name: found for job in jobs if (found := validate_fold(job, cases, device))}
    scores = [score for found in by_fold.values() for score in found]
    if calibration := fit_calibration(scores, tuple(by_fold)):
        calibration.save(run.model / "calibration.json")
    else:
        (run.model / "calibration.json").unlink(missing_ok=True)
    if not scores:
        return None
    evaluation = summarise(scores)
    evaluation.save(run.validation)
    return evaluation

"""pcaunet_demo."""

import logging
from pathlib import Path

from pcaunet.evaluation.evaluate import evaluate_predictions
from pcaunet.evaluation.scoring import Evaluation
from pcaunet.files import claim
from pcaunet.inference.gradcam import GradCAM
from pcaunet.simulation.cohort import simulate_cohort
from pcaunet.workflows.planning import plan_cohort
from pcaunet.workflows.predict import predict_cohort
from pcaunet.workflows.train import train_model

log = logging.getLogger(__name__)


def run_demo(
    folder: Path | str,
    *,
    time: str | float = "2.5m",
    train: int = 48,
    test: int = 12,
    seed: int = 0,
    device: str = "auto",
) -> Evaluation:
    """Simulates a cohort, then plans, trains, predicts and evaluates it."""
    folder = Path(folder)
    claim(folder, ("cohort", "run", "predictions", "evaluation"), ".pcaunet-demo")
    log.info("Simulating %d training and %d test cases. No real scan is used.", train, test)
    training, unseen = simulate_cohort(folder / "cohort", train=train, test=test, seed=seed)
    # The small networks suit a few minutes of training on any device.
    plan_cohort(training, folder / "run", settings={"budget": "cpu", "seed": seed})
    train_model(folder / "run", folds="all", time=time, device=device, restart=True)
    predict_cohort(unseen, folder / "predictions", [folder / "run" / "model"], hooks=[GradCAM()], device=device)
    evaluation = evaluate_predictions(folder / "predictions", unseen, folder / "evaluation")
    log.info("Open %s to see the results. All of it is SIMULATED.", folder / "predictions" / "index.html")
    return evaluation

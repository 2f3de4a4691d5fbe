from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="the folder of real scans; tests that need it are skipped without it")


@pytest.fixture(scope="session")
def real_data(request):
    folder = request.config.getoption("--data")
    if folder is None:
        pytest.skip("needs --data")
    return folder.resolve()


@pytest.fixture(scope="session")
def small_cohort(tmp_path_factory):
    """train.csv (9 cases) and test.csv (3), simulated with coarse voxels."""
    from pcaunet.simulation.cohort import simulate_cohort

    return simulate_cohort(tmp_path_factory.mktemp("cohort"), train=9, test=3, small=True)


@pytest.fixture(scope="session")
def tiny_run(small_cohort, tmp_path_factory):
    """Planned with TINY, and trained on all cases for a few seconds. Do not write to it."""
    from plan_builders import TINY

    from pcaunet import plan_cohort, train_model

    run = tmp_path_factory.mktemp("run")
    plan_cohort(small_cohort[0], run, folds=3, settings=TINY)
    train_model(run, folds="all", epochs=35)
    return run


@pytest.fixture(scope="session")
def tiny_model(tiny_run):
    """The folder of a three-channel model of gland, zones and lesions, with a prior."""
    return tiny_run / "model"


@pytest.fixture
def no_training_pictures(monkeypatch):
    """They take longer to draw than a test takes to train."""
    for name in ("save_progress_plot", "save_prior_picture"):
        monkeypatch.setattr(f"pcaunet.workflows.train.{name}", lambda *_: None)
    monkeypatch.setattr("pcaunet.evaluation.plots.save_plots", lambda *_: None)


@pytest.fixture
def step_clock(monkeypatch):
    """A clock on which a training step takes a second and nothing else takes time."""
    from pcaunet.training.stage import StageTrainer

    clock, step = SimpleNamespace(seconds=0), StageTrainer._step

    def step_of_a_second(*arguments):
        clock.seconds += 1
        return step(*arguments)

    monkeypatch.setattr("time.monotonic", lambda: 1.0 + clock.seconds)
    monkeypatch.setattr(StageTrainer, "_step", step_of_a_second)
    return clock

from pathlib import Path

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
    train_model(run, folds="all", epochs=20)
    return run


@pytest.fixture(scope="session")
def tiny_model(tiny_run):
    """The folder of a three-channel model of gland, zones and lesions, with a prior."""
    return tiny_run / "model"

"""Two gloo processes, started as torchrun starts them."""

import os
import signal
import socket
import subprocess
import sys

from plan_builders import TINY

from pcaunet import Model, plan_cohort
from pcaunet.training.checkpoint import read_progress

# pcaunet_train, but each rank notes what it writes and its weights after every step, and one may be killed.
RANK = """
import hashlib, os, pathlib, signal, sys
from pcaunet.cli.train import app
from pcaunet.training import stage

notes = open(f"{sys.argv[1]}/notes{os.environ['RANK']}", "a", buffering=1)
fatal_step, step = int(sys.argv[2]), stage.StageTrainer._step
stage.CHECKPOINT_SECONDS = 0

def noted_step(self, *arguments):
    if os.environ["RANK"] == "1" and self.state.progress.step == fatal_step:
        os.kill(os.getpid(), signal.SIGKILL)
    loss = step(self, *arguments)
    weights = b"".join(one.detach().numpy().tobytes() for one in self.state.network.parameters())
    print("weights", hashlib.sha256(weights).hexdigest(), file=notes)
    return loss

stage.StageTrainer._step = noted_step
sys.addaudithook(lambda event, paths: event == "os.rename" and "/run/" in str(paths[1]) and print("wrote", file=notes))
import pcaunet.workflows.train as train
train.save_progress_plot = train.save_prior_picture = lambda *_: None
app(["-i", f"{sys.argv[1]}/run", "--fold", "all", "--epochs", "1"])
"""


def run_ranks(folder, fatal_step):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, folder, str(fatal_step)],
            env=os.environ | meeting | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    messages = [rank.communicate(timeout=240)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], messages[0]


def test_ranks_stay_equal_one_writes_and_a_killed_rank_ends_a_job_that_can_resume(small_cohort, tmp_path):
    plan_cohort(small_cohort[0], tmp_path / "run", folds=3, settings=TINY)
    codes, message = run_ranks(tmp_path, fatal_step=2)
    assert codes == [2, -signal.SIGKILL], message
    assert "another rank has stopped" in message
    assert read_progress(tmp_path / "run/training/fold_all/locator.safetensors").step == 2

    codes, message = run_ranks(tmp_path, fatal_step=-1)
    assert codes == [0, 0], message
    assert Model.load(tmp_path / "run").members[0].record.steps == {"locator": 3, "main": 3}
    first, second = ((tmp_path / f"notes{rank}").read_text().splitlines() for rank in "01")
    assert "wrote" in first
    assert [line for line in first if line != "wrote"] == second
    assert len(set(second)) == 6

"""Stop plan, train and predict at random moments, run them again, and compare with an unbroken run.

The cohort is small and simulated, and everything runs on one thread. Each command is forked from a process that has
imported its libraries, so the signals fall in the work and not in start-up, and training saves checkpoints often, so
that a rerun has one to continue from. Exits with 1 if any trial went wrong.

    python benchmarks/interruptions.py [--moments 20] [--signal KILL|TERM|INT] [--epochs 6] [--folds 0 all]
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

from plan_builders import TINY
from prediction_builders import contents

from pcaunet.simulation.cohort import simulate_cohort
from pcaunet.training import stage

PRELOADED = ("workflows.planning", "workflows.train", "workflows.predict", "reporting.report", "reporting.index")
LONGEST_SECONDS = 600
MAY_DIFFER = "training/"
"""Logs, plots and checkpoints hold clock times."""


def start(command: str, arguments: list, log: Path) -> multiprocessing.Process:
    def run() -> None:
        with log.open("w") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            app(list(map(str, arguments)))

    app = importlib.import_module(f"pcaunet.cli.{command}").app
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def finish(process: multiprocessing.Process) -> int | None:
    """The exit code, or None if it hung."""
    process.join(LONGEST_SECONDS)
    code = process.exitcode
    process.kill()
    return code


def results(folder: Path) -> dict[str, str]:
    found = {name: digest for name, digest in contents(folder).items() if not name.startswith(MAY_DIFFER)}
    for path in folder.glob("model/fold_*/member.json"):
        found[path.relative_to(folder).as_posix()] = json.dumps(json.loads(path.read_bytes()) | {"seconds": None})
    return found


def taken_as_whole(folder: Path, unbroken: dict[str, str]) -> list[str]:
    """The files that are missing or wrong although their case's record is there."""
    found = results(folder)
    cases = tuple(f"{path.parent.name}/" for path in folder.glob("*/case.json"))
    return [name for name in unbroken if name.startswith(cases) and found.get(name) != unbroken[name]]


def examine(command: str, arguments: list, folder: Path, options: argparse.Namespace) -> int:
    """Returns the number of faulty trials, and leaves a finished run in the folder."""
    before, log = folder.with_name(f"before-{command}"), folder.with_name("log.txt")
    folder.mkdir(exist_ok=True)
    shutil.copytree(folder, before)
    started = time.monotonic()
    if finish(start(command, arguments, log)) != 0:
        sys.exit(f"the unbroken {command} failed:\n{log.read_text()}")
    seconds, unbroken = time.monotonic() - started, results(folder)
    stopped = faulty = 0
    while stopped < options.moments:
        shutil.rmtree(folder)
        shutil.copytree(before, folder)
        moment = random.uniform(0.05, 1) * seconds
        process = start(command, arguments, log)
        process.join(moment)
        if process.is_alive():
            os.kill(process.pid, signal.Signals[f"SIG{options.signal}"])
        code, said = finish(process), log.read_text()
        if code == 0:  # It had finished, so this was no trial.
            seconds *= 0.9
            continue
        faults = [f"partial {name}" for name in taken_as_whole(folder, unbroken)]
        if code is None or (options.signal != "KILL" and ("Traceback" in said or "stopped." not in said)):
            faults.append(f"exit {code} with {said[-300:]!r}")
        if finish(start(command, arguments, log)) != 0:
            faults.append(f"the rerun failed with {log.read_text()[-300:]!r}")
        faults += sorted({f"{name} differs" for name, _ in unbroken.items() ^ results(folder).items()})
        stopped, faulty = stopped + 1, faulty + bool(faults)
        if faults:
            print(f"{command}, stopped at {moment:.2f} s: {'; '.join(faults[:8])}")
    print(f"{command}: {stopped - faulty} of {stopped} SIG{options.signal} trials gave the same {len(unbroken)} files")
    return faulty


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--moments", type=int, default=20)
    parser.add_argument("--signal", choices=["KILL", "TERM", "INT"], default="KILL")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--folds", nargs="+", default=["0", "all"])
    parser.add_argument("--cases", type=int, default=6, help="to train on, and as many to predict")
    parser.add_argument("--checkpoint-seconds", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    for name in (*(f"pcaunet.{name}" for name in PRELOADED), "torch._dynamo"):
        importlib.import_module(name)
    stage.CHECKPOINT_SECONDS = options.checkpoint_seconds
    with tempfile.TemporaryDirectory() as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "out")
        train, test = simulate_cohort(Path(scratch, "cohort"), train=options.cases, test=options.cases, small=True)
        settings = [f"--set={key}={json.dumps(value)}" for key, value in TINY.items()]
        faulty = examine("plan", ["-i", train, "-o", run, "--folds", 3, *settings], run, options)
        training = ["-i", run, "--epochs", options.epochs, "--device", "cpu", "--fold", *options.folds]
        faulty += examine("train", training, run, options)
        faulty += examine("predict", ["-i", test, "-o", out, "-m", run / "model", "--device", "cpu"], out, options)
    return int(faulty > 0)


if __name__ == "__main__":
    sys.exit(main())

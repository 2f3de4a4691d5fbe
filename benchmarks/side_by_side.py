"""pcaunet beside nnU-Net and MONAI on PROMISE12: python benchmarks/side_by_side.py DATA OUT --peers PYTHON

PYTHON is the interpreter of an environment made from peers/requirements.txt. Run it on a quiet machine; it takes
about half an hour on two cores. Each finished part is kept in OUT/results.json, and a second call does only the rest.
"""

import argparse
import operator
import os
import sys
import traceback
from functools import reduce
from pathlib import Path
from time import perf_counter

from peers import networks_alone, whole_commands
from peers.bench import CPUS, Bench, fresh, read_json

from pcaunet.files import write_json

PARTS = {
    "help": whole_commands.show_help,
    "plan": whole_commands.plan,
    "train_ours": whole_commands.train_ours,
    "train_rival": whole_commands.train_rival,
    "time_to_dice": whole_commands.time_to_dice,
    "predict": whole_commands.predict,
    "same_network": networks_alone.same_network,
    "arithmetic": networks_alone.arithmetic,
}
COMPARISONS = {"≥": operator.ge, ">": operator.gt, "<": operator.lt}
# A title, the figure's key in results.json, its format, and any target as a number or as another figure's key.
ROWS = [
    ("Plan and preprocess", "plan.ratio", "{:.1f}×", "≥", 8),
    ("Time to the rival's Dice", "time_to_dice.ratio", "{:.1f}×", "≥", 10),
    ("Dice after the full time", "train_ours.dice.mean", "{:.3f}", "≥", 0.88),
    ("  the lowest case", "train_ours.dice.lowest", "{:.3f}"),
    ("  the rival's mean", "train_rival.dice.mean", "{:.3f}"),
    ("  with its largest component", "train_rival.dice_largest_component.mean", "{:.3f}"),
    ("  the rival's steps", "train_rival.steps", "{}"),
    ("Predict, whole command", "predict.ratio", "{:.1f}×", "≥", 10),
    ("  at a higher Dice", "train_ours.dice.mean", "{:.3f}", ">", "train_rival.better_dice"),
    ("The same network, nnU-Net", "same_network.nnunet.ratio", "{:.2f}×", "≥", 2),
    ("  lowest Dice between masks", "same_network.nnunet.lowest_mask_dice", "{:.4f}"),
    ("The same network, MONAI", "same_network.monai.ratio", "{:.2f}×", "≥", 2),
    ("  lowest Dice between masks", "same_network.monai.lowest_mask_dice", "{:.4f}"),
    ("  MONAI under autocast", "same_network.monai_autocast.ratio", "{:.2f}×"),
    ("  pcaunet in float32", "same_network.pcaunet_float32.ratio", "{:.2f}×"),
    ("Arithmetic, CPU budget", "arithmetic.cpu.share", "{:.0%}", "≥", 0.8),
    ("  both in float32", "arithmetic.float32.cpu.share", "{:.0%}"),
    ("Arithmetic, GPU budget", "arithmetic.gpu.share", "{:.0%}", "≥", 0.8),
    ("  both in float32", "arithmetic.float32.gpu.share", "{:.0%}"),
    ("Training waits for data", "train_ours.waiting_share", "{:.1%}", "<", 0.05),
    ("The slowest --help", "help.slowest_seconds", "{:.2f} s", "<", 0.3),
]


def figure(results, key):
    return reduce(operator.getitem, key.split("."), results)


def table_row(results, title, key, form, comparison=None, target=None):
    try:
        value = figure(results, key)
        target = figure(results, target) if isinstance(target, str) else target
    except KeyError:
        return f"{title:<32}{'not run':>12}"
    line = f"{title:<32}{'not reached' if value is None else form.format(value):>12}"
    if comparison is None:
        return line
    met = value is not None and COMPARISONS[comparison](value, target)
    return f"{line}   {comparison} {form.format(target):<8}{'met' if met else 'MISSED'}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds promise12/")
    parser.add_argument("out", type=Path, help="a folder for this benchmark alone")
    parser.add_argument("--peers", type=Path, required=True, metavar="PYTHON")
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each tool")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--again", action="store_true", help="measure finished parts again")
    parser.add_argument("--budgets", nargs="+", type=float, default=[30, 45, 60, 90], help="time_to_dice's seconds")
    parser.add_argument("--model", type=Path, help="for predict, same_network and arithmetic, in place of train_ours'")
    parser.add_argument("--cases", type=int, help="only so many cases of each cohort (5 or more), for a trial")
    options = parser.parse_args()
    for path in (options.data / "promise12" / "all.csv", options.peers.with_name("nnUNetv2_predict")):
        if not path.exists():
            parser.error(f"{path} is missing")
    if options.out.exists() and any(options.out.iterdir()) and not (options.out / "results.json").exists():
        parser.error(f"{options.out} holds other files. Give a new folder")
    return options


def main(options):
    out, failed = options.out.resolve(), []
    path = out / "results.json"
    results = read_json(path) if path.exists() else {}
    write_json(path, results)
    for part in (part for part in PARTS if part in options.only):
        if part in results and not options.again:
            print(f"{part}: kept from before; --again measures it anew")
            continue
        bench = Bench(
            data=options.data.resolve(),
            out=out,
            part=part,
            peers=options.peers.absolute(),  # Resolving the link would leave its environment.
            model=(options.model or out / "run" / "model").resolve(),
            seconds=60 * options.minutes,
            budgets_seconds=options.budgets,
            most_cases=options.cases,
            results=results,
        )
        if options.again or not bench.folder.exists():
            results.pop(part, None)
            write_json(path, results)
            fresh(bench.folder)
        conditions, start = (
            {"cpus": CPUS, "load_before": os.getloadavg()[0], "most_cases": options.cases},
            perf_counter(),
        )
        try:
            results[part] = PARTS[part](bench) | {"conditions": conditions}
        except Exception:  # The other parts are still worth their time.
            traceback.print_exc()
            failed.append(part)
        write_json(path, results)
        print(
            f"{part}: {'FAILED' if part in failed else 'done'} in {perf_counter() - start:.0f} s on {CPUS} CPUs",
            flush=True,
        )
    print(f"\n{'':<32}{'measured':>12}   target", *(table_row(results, *row) for row in ROWS), sep="\n")
    print(f"\nThe times behind the ratios are in {path}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(parse_arguments()))

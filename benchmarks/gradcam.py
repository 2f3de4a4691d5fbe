"""Grad-CAM on a trained model: exactness, tiles, cost, memory and the sanity tests.

python benchmarks/gradcam.py MODEL COHORT             on cases that the model has not seen
python benchmarks/gradcam.py MODEL COHORT --choose    every layer and method by the deletion test; use other cases
"""

import argparse
import resource
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from captum.attr import LayerGradCam

from pcaunet import GradCAM, Predictor, explain_model, find_cases
from pcaunet.evaluation.heat_maps import score_lost, similarity
from pcaunet.inference.attribution import Probe, layer_names
from pcaunet.inference.gradcam import voxel_weights
from pcaunet.inference.sanity import DELETED, Trial
from pcaunet.inference.voxel_sets import voxel_parts
from pcaunet.networks.blocks import enlarge
from pcaunet.reporting.explanation import summary_lines

METHODS = ("gradcam", "hirescam")


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start


def cost_and_peaks(predictor, hook, cases, class_name):
    """Returns a probe and its voxel weights, from the first case in which something was predicted."""
    ratios, plain_seconds, inside, example = [], [], [], None
    predictor.predict(cases[0])
    for case in cases:
        (prediction, runs), plain = timed(predictor.predict_with_runs, predictor.load(case))
        result, added = timed(hook, prediction, runs)
        if parts := voxel_parts("predicted", class_name, prediction):
            (heat,) = result.maps.values()
            inside.append(heat.array.any() and any(part.array.flat[heat.array.argmax()] for part in parts.values()))
            ratios.append((1 + added / plain, len(parts)))
            plain_seconds.append(plain)
            example = example or (Probe.of(runs[0], class_name), voxel_weights(parts, runs[0].grid))
    print(f"Peak in the explained {class_name}: {sum(inside)} of {len(inside)} cases (target 90%)")
    print(
        f"CPU time against a plain prediction of {np.median(plain_seconds):.2f} s, without reading and writing: "
        f"median {np.median(ratios, 0)[0]:.2f}×, worst {max(ratios)[0]:.2f}× with {max(ratios)[1]} parts (target 4×)"
    )
    print(f"Peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB (target 4 GB)")
    return example


def around(weights, inputs, shape_zyx):
    """Both, cut or mirrored out to a shape around the set's first voxel of full weight."""
    centre = np.unravel_index(weights.sum(0).argmax(), inputs.shape[1:])
    padding = [(0, 0), *((length // 2, length // 2) for length in shape_zyx)]
    window = (slice(None), *(slice(start, start + length) for start, length in zip(centre, shape_zyx, strict=True)))
    return [np.pad(array, padding, "reflect")[window] for array in (weights, inputs)]


def against_captum(probe, weights):
    weights, inputs = around(weights, probe.run.inputs, probe.run.plan.patch_size[::-1])
    probe, errors = replace(probe, run=replace(probe.run, inputs=inputs)), []
    network, seed = probe.network, torch.tensor(weights.sum(0))
    channel = network.outputs.channel(probe.class_name)
    for layer in layer_names(network.plan):
        peer = LayerGradCam(lambda x: (network(x)[:, channel] * seed).sum((1, 2, 3)), network.get_submodule(layer))
        signed = enlarge(peer.attribute(torch.tensor(inputs)[None].requires_grad_()).detach(), inputs.shape[1:])[0, 0]
        ours = probe.attribute(weights, layer, "gradcam").heat
        errors.append(np.abs(ours - signed.relu().numpy()).max() / float(signed.abs().max()))
    print(
        f"Largest difference from Captum over {len(errors)} layers, of the map's peak: {max(errors):.1e} (target 1e-5)"
    )


def tiles_against_one_pass(probe, weights, layer):
    plan = probe.run.plan
    if plan.network.pools_globally:
        print("The network pools globally, so it always runs at its patch size.")
        return
    patch_zyx = np.array(plan.patch_size[::-1])
    weights, inputs = around(weights, probe.run.inputs, patch_zyx * (1, 4, 4))
    for method in METHODS:
        maps, counts = [], []
        for patches in (16, 9):
            limit = plan.inference.model_copy(update={"largest_pass_voxels": int(patches * patch_zyx.prod())})
            run = replace(probe.run, inputs=inputs, plan=plan.model_copy(update={"inference": limit}))
            limited = replace(probe, run=run)
            maps.append(limited.attribute(weights, layer, method).heat.ravel())
            counts.append(len(limited.tiling().windows))
        found = f"correlation {np.corrcoef(maps)[0, 1]:.5f} (target 0.99)" if counts[0] == 1 else "no one pass fits"
        print(f"{method}, {counts[1]} tiles against one pass: {found}")


def sanity_tests(arguments, class_name):
    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch)
        result = explain_model(
            arguments.cohort, arguments.model, output, classes=[class_name], max_cases=arguments.tested, device="cpu"
        )
    tests = result.figures[class_name]
    print(*summary_lines(result), sep="\n")
    for name, steps in list(tests["score_lost"].items())[1:]:
        print(f"Deletes faster than {name}: {steps['beaten']['value']:.0%} of {steps['beaten']['cases']} cases")
    for measure in ("ssim", "ssim_hot", "mutual_information"):
        steps = tests[measure]["cumulative"]
        print(f"{measure}, cumulative:", ", ".join(f"{layer} {step['value']:.2f}" for layer, step in steps.items()))


def choose(predictor, cases, class_name):
    found = defaultdict(list)
    layers = layer_names(predictor.models[0].plan.network)
    for case in cases:
        prediction, runs = predictor.predict_with_runs(case)
        if not (parts := voxel_parts("predicted", class_name, prediction)):
            continue
        probes = [Probe.of(run, class_name) for run in runs]
        inside = voxel_weights(parts, runs[0].grid).sum(0)
        for method, layer in product(METHODS, layers):
            trial = Trial(GradCAM(class_name, layer, method=method), probes, parts)
            lost = score_lost(trial.deletion_curve(trial.heat), DELETED)
            hit = trial.heat.any() and inside.flat[trial.heat.argmax()] >= inside.max() / 2
            found[method, layer].append((lost, hit, similarity(trial.heat, trial.logit_map.clip(0))["ssim_hot"]))
        found["logit", "only"].append((score_lost(trial.deletion_curve(trial.logit_map), DELETED), 1, 1))
    print(f"{'':22} probability lost, peak inside, SSIM with the logit where hot")
    for (method, layer), rows in found.items():
        print(f"{method:9} {layer:12}", *(f"{mean:6.3f}" for mean in np.mean(rows, 0)), f" {len(rows)} cases")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--class", dest="class_name")
    parser.add_argument("--cases", type=int, default=30, help="for the peak, the cost and --choose")
    parser.add_argument("--tested", type=int, help="cases for randomisation and deletion; by default 9 / members")
    parser.add_argument("--output", type=Path, help="keep the report here")
    parser.add_argument("--choose", action="store_true")
    arguments = parser.parse_args()

    predictor, hook = Predictor(arguments.model, device="cpu"), GradCAM(arguments.class_name)
    (model,) = predictor.models
    class_name, cases = hook.check([model.plan]), find_cases(arguments.cohort)[: arguments.cases]
    arguments.tested = arguments.tested or max(9 // len(model.members), 2)
    print("SIMULATED" if model.simulated else "Real", f"model of {len(model.members)} members")
    if arguments.choose:
        choose(predictor, cases, class_name)
    else:
        print(hook.method_for(model.plan), "at", hook.layer_for(model.plan))
        example = cost_and_peaks(predictor, hook, cases, class_name)
        against_captum(*example)
        tiles_against_one_pass(*example, hook.layer_for(model.plan))
        sanity_tests(arguments, class_name)
    print(f"This took {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()

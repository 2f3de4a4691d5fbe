"""nnU-Net, tuned for a CPU. It runs in the peers' environment, with nnU-Net's three folders set.

tuned_nnunet.py prepare DATASET PROCESSES
tuned_nnunet.py train DATASET SECONDS THREADS RESULT
tuned_nnunet.py try DATASET SECONDS THREADS RESULT
"""

import json
import os
import sys
from pathlib import Path
from time import monotonic

CONFIGURATION = "3d_fullres"
SPACING_ZYX_MM, PATCH_ZYX, WIDTHS = [3.0, 2.0, 2.0], [24, 64, 64], [8, 16, 32, 64, 128]


def prepare(dataset, processes):
    """nnU-Net's own fingerprint, plan and preprocessing, with a coarser spacing and a smaller network."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

    api.extract_fingerprint_dataset(dataset, num_processes=processes, verbose=False)
    plans, name = api.plan_experiment_dataset(dataset, overwrite_target_spacing=SPACING_ZYX_MM)
    _, strides, kernels, _, _ = get_pool_and_conv_props(SPACING_ZYX_MM, PATCH_ZYX, 4, 999)
    configuration = plans["configurations"][CONFIGURATION]
    configuration |= {"patch_size": PATCH_ZYX, "batch_size": 2}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": len(WIDTHS),
        "features_per_stage": WIDTHS,
        "kernel_sizes": kernels,
        "strides": strides,
        "n_conv_per_stage": [2] * len(WIDTHS),
        "n_conv_per_stage_decoder": [2] * (len(WIDTHS) - 1),
    }
    Path(os.environ["nnUNet_preprocessed"], plans["dataset_name"], f"{name}.json").write_text(json.dumps(plans))  # noqa: SIM112
    api.preprocess_dataset(dataset, name, [CONFIGURATION], [processes])


def train(dataset, seconds, threads, started=None):
    """The stock trainer's steps, with its learning rate falling by the clock, and no validation, plots or epochs.

    The time counts from `started`, or else from the second step. A trainer class of our own would serve too, but
    nnUNetv2_predict would then import every trainer in search of it, and look slower than it is.
    """
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.set_num_threads(threads)
    trainer = get_trainer_from_args(str(dataset), CONFIGURATION, "all", device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    trainer.train_step(next(trainer.dataloader_train))
    first, steps, waiting_seconds = monotonic(), 0, 0.0
    end = (started or first) + seconds
    while (now := monotonic()) < end or not steps:
        trainer.lr_scheduler.step((now - first) / max(end - first, 1) * trainer.num_epochs)
        batch = next(trainer.dataloader_train)
        waiting_seconds += monotonic() - now
        trainer.train_step(batch)
        steps += 1
    trainer.on_train_end()
    return {
        "steps": steps + 1,
        "steps_per_second": steps / (now - first),
        "waiting_share": waiting_seconds / (now - first),
    }


if __name__ == "__main__":
    started = monotonic()
    job, dataset, *arguments = sys.argv[1:]
    if job == "prepare":
        prepare(int(dataset), int(arguments[0]))
    else:
        seconds, threads, result = arguments
        figures = train(int(dataset), float(seconds), int(threads), started if job == "train" else None)
        Path(result).write_text(json.dumps(figures))

"""A preset fixes some of the plan's keys. The fingerprint decides the rest."""

from typing import Any

_DEFAULT = {"spacing_mm": (0.78, 0.78, 3.0), "patch_size": (64, 64, 16), "sampling": "class_balanced"}

# Neither paper has a guide channel or any augmentation beyond what it lists.
_PAPER = {
    "guide": False,
    "locator.vote": 0.0,
    "network.downsampling": "max_pool",
    "network.decoder_convolutions": 2,
    "training.optimiser.name": "adam",
    "training.optimiser.weight_decay": 0.0,
    "training.loss.dice_weight": 0.0,
    "training.loss.lesion_dice_weight": 0.0,
    "training.loss.lesion_weight": 1.0,
    "training.augmentation.slice_scale": 0.0,
    "training.augmentation.stretch": 0.0,
    "training.augmentation.elastic_mm": 0.0,
    "training.augmentation.intensity": 0.0,
    "training.augmentation.guide_error_mm": 0.0,
}

_OTHER_SCANNERS = {"tilt_degrees": 20.0, "elastic_mm": 3.0, "intensity": 1.3, "tissue_contrast": 0.7}

PRESETS: dict[str, dict[str, Any]] = {
    "default": _DEFAULT,
    "native": {"sampling": "class_balanced"},
    "anatomy": {
        **_DEFAULT,
        **{
            f"{stage}training.augmentation.{key}": value
            for stage in ("", "locator.")
            for key, value in _OTHER_SCANNERS.items()
        },
        "budget": "cpu",
        "channels": ("t2w",),
        "classes": ("gland", "pz", "tz"),
        "network.widths": (24, 32, 64, 96),
        "training.loss.dice_weight": 0.5,
        # A long-trained locator is nearly right on its training scans, and the main network must not trust it so.
        "training.augmentation.guide_error_mm": 4.0,
        "training.augmentation.truncation": 0.1,
        "training.epochs": 720,
        "locator.training.augmentation.truncation": 0.25,
        "locator.training.epochs": 400,
    },
    "gunashekar2022": {
        **_DEFAULT,
        **_PAPER,
        "classes": ("gland", "lesion"),
        "prior": None,
        "keep_patch_inside": False,
        "diffusion.high_b": 1400.0,
        "network.output": "softmax",
        "network.norm": "batch",
        "network.kernels": ((3, 3, 3),) * 4,
        "network.strides": ((1, 1, 1), *((2, 2, 2),) * 3),
        "training.epochs": 150,
        "training.loss.kind": "cross_entropy",
        "training.optimiser.learning_rate": 0.001,
        "training.optimiser.schedule": "constant",
        "training.augmentation.flip": False,
        "training.augmentation.scale": 0.0,
        "training.augmentation.rotation_probability": 0.7,
        "inference.flip": False,
    },
    "saha2020": {
        **_PAPER,
        "spacing_mm": (0.5, 0.5, 3.6),
        "patch_size": (144, 144, 18),
        "crop.size": (144, 144, 18),
        "sampling": "centre",
        "keep_patch_inside": False,
        "classes": ("lesion",),
        "normalisation.t2w": "zscore",
        "normalisation.adc": "zscore",
        "normalisation.hbv": "zscore",
        "network.strides": ((1, 1, 1), (2, 2, 1), (2, 2, 1), (2, 2, 2), (2, 2, 1)),
        "training.batch_size": 4,
        "training.loss.kind": "focal",
        "training.loss.focal_alpha": 0.75,
        "training.loss.focal_gamma": 2.0,
        "training.optimiser.schedule": "cyclic",
        "training.optimiser.lowest_rate": 1e-6,
        "training.optimiser.learning_rate": 2.5e-4,
        "training.augmentation.flip": True,
        "training.augmentation.rotation_degrees": 7.5,
        "training.augmentation.rotation_probability": 1.0,
        "training.augmentation.shift": 0.05,
        "training.augmentation.scale": 0.05,
        "inference.flip": True,
    },
}

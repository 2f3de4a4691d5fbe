"""Plans small enough to train in a test."""

TINY = {
    "budget": "cpu",
    "spacing_mm": (2.0, 2.0, 4.0),
    "patch_size": (24, 24, 8),
    "network.widths": (8, 12),
    "network.strides": ((1, 1, 1), (2, 2, 2)),
    "training.batch_size": 3,
    "training.steps_per_epoch": 3,
    "locator.spacing_mm": (4.0, 4.0, 4.0),
    "locator.patch_size": (16, 16, 12),
    "locator.network.widths": (8, 12, 16),
    "locator.network.strides": ((1, 1, 1), (2, 2, 2), (2, 2, 2)),
    "locator.training.batch_size": 2,
    "locator.training.steps_per_epoch": 3,
}

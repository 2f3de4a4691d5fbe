"""Prostate segmentation and cancer detection on bi-parametric MRI.

The names below are the public API. Each is imported on first use, so that `import pcaunet` costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "cohort.case": ["Case", "ReadOptions"],
    "cohort.find": ["find_cases"],
    "errors": ["CaseError", "PcaunetError"],
    "evaluation.evaluate": ["evaluate_predictions"],
    "fingerprint": ["Fingerprint"],
    "geometry": ["Grid", "Volume"],
    "inference.gradcam": ["GradCAM"],
    "inference.hooks": ["Hook", "HookResult", "MemberRun"],
    "inference.predictor": ["Predictor"],
    "model": ["Model"],
    "plan": ["Plan"],
    "prediction": ["Prediction"],
    "workflows.comparison": ["compare_priors"],
    "workflows.demo": ["run_demo"],
    "workflows.explain": ["explain_model"],
    "workflows.export": ["export_onnx"],
    "workflows.planning": ["check_cohort", "plan_cohort"],
    "workflows.predict": ["predict_cohort"],
    "workflows.train": ["train_model"],
    "workflows.tune": ["tune_plan"],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pcaunet' has no attribute '{name}'")
    return getattr(import_module(f"pcaunet.{_MODULES[name]}"), name)

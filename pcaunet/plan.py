"""The plan: all that the trainer and the predictor are told. Sizes and spacings are in x, y, z order."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pcaunet.documents import Document, set_key
from pcaunet.geometry import Size, as_size
from pcaunet.scan import Channel

ClassName = Literal["gland", "pz", "tz", "lesion"]
CLASSES: tuple[ClassName, ...] = ("gland", "pz", "tz", "lesion")
Normalisation = Literal["zscore", "local", "population"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Voxels = tuple[PositiveInt, PositiveInt, PositiveInt]
Millimetres = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class NetworkPlan(Document):
    architecture: Literal["unet", "seresnet", "unetpp", "attention"] = "unet"
    widths: tuple[PositiveInt, ...] = Field(min_length=2)
    kernels: tuple[Voxels, ...]
    strides: tuple[Voxels, ...]
    """Into each level. A first stride above 1 makes the whole network run at that lower resolution."""
    downsampling: Literal["strided", "max_pool"] = "strided"
    norm: Literal["batch", "instance"] = "batch"
    decoder_convolutions: PositiveInt = 2
    output: Literal["sigmoid", "softmax"] = "sigmoid"

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if not len(self.widths) == len(self.kernels) == len(self.strides):
            raise ValueError("widths, kernels and strides need one entry for each level")
        if any(length % 2 == 0 for kernel in self.kernels for length in kernel):
            raise ValueError("kernels must be odd")
        return self

    @property
    def total_stride(self) -> Size:
        return as_size(np.prod(self.strides, axis=0))

    @property
    def pools_globally(self) -> bool:
        """Such a network's result depends on the size of its input, so it must run at its training patch size."""
        return self.norm == "instance" or self.architecture == "seresnet"


class LossPlan(Document):
    kind: Literal["cross_entropy", "focal"] = "cross_entropy"
    focal_alpha: Fraction = 0.75
    focal_gamma: NonNegativeFloat = 2.0
    lesion_weight: NonNegativeFloat = 30.0
    dice_weight: NonNegativeFloat = 1.0
    lesion_dice_weight: NonNegativeFloat = 0.0


class OptimiserPlan(Document):
    name: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 0.02
    schedule: Literal["linear", "constant", "cyclic"] = "linear"
    lowest_rate: NonNegativeFloat = 1e-6
    cycles: PositiveInt = 10
    final_amplitude: Annotated[float, Field(gt=0, le=1)] = 0.1


class AugmentationPlan(Document):
    flip: bool = True
    rotation_degrees: NonNegativeFloat = 15.0
    rotation_probability: Fraction = 0.7
    tilt_degrees: Annotated[float, Field(ge=0, le=45)] = 0.0
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.25
    slice_scale: Annotated[float, Field(ge=0, lt=1)] = 0.2
    stretch: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    shift: Fraction = 0.0
    elastic_mm: NonNegativeFloat = 2.0
    guide_error_mm: NonNegativeFloat = 2.5
    truncation: Fraction = 0.0
    intensity: NonNegativeFloat = 1.0
    tissue_contrast: NonNegativeFloat = 0.0


Precision = Literal["auto", "float32"]
"""auto: 16 bits where the device has them."""


class TrainingPlan(Document):
    batch_size: PositiveInt = 2
    epochs: PositiveInt = 150
    steps_per_epoch: PositiveInt = 50
    precision: Precision = "auto"
    compile: bool = False
    """With torch.compile, on a GPU. On a CPU that makes steps slower, so it is never done."""
    loss: LossPlan = LossPlan()
    optimiser: OptimiserPlan = OptimiserPlan()
    augmentation: AugmentationPlan = AugmentationPlan()


class StagePlan(Document):
    """What the locator and the main network both have."""

    spacing_mm: Millimetres
    patch_size: Voxels
    sampling: Literal["class_balanced", "centre"] = "class_balanced"
    keep_patch_inside: bool = False
    """Whether a patch that would reach out of the scan is moved back in, off its drawn centre."""
    network: NetworkPlan
    training: TrainingPlan = TrainingPlan()

    @model_validator(mode="after")
    def _check_patch(self) -> Self:
        stride = self.network.total_stride
        if np.any(np.mod(self.patch_size, stride)):
            raise ValueError(
                f"patch_size {list(self.patch_size)} must be a multiple of the network's total stride {list(stride)}; "
                "pcaunet_plan --set patch_size=X,Y,Z derives a network that fits"
            )
        return self


class LocatorPlan(StagePlan):
    source: Literal["cohort", "bundled"] = "cohort"
    """Trained on the cohort's glands, or taken as it is from the bundled model."""
    time_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Its part of a fold's --time."""
    vote: Fraction = 0.25
    """Its weight in the final gland, beside the main network's."""

    @property
    def trained_share(self) -> float:
        return self.time_share if self.source == "cohort" else 0.0


class CropPlan(Document):
    margin_mm: NonNegativeFloat = 12.0
    """Around the located gland."""
    size: Voxels | None = None
    """A fixed size, centred on the located gland, in place of the margin."""


class DiffusionPlan(Document):
    adc_source: Literal["given", "fitted"] = "given"
    """"given": the scanner's or the user's map where there is one, else a fit. "fitted": always a fit."""
    hbv_source: Literal["given", "synthesised"] = "given"
    high_b: PositiveFloat = 1400.0
    register_to_t2w: bool = True


class PriorPlan(Document):
    mu: Annotated[float, Field(ge=0, le=0.33)] = 0.01


class InferencePlan(Document):
    flip: bool = True
    precision: Precision = "auto"
    largest_pass_voxels: PositiveInt = 2**22
    tile_overlap: Annotated[float, Field(ge=0, lt=1)] = 0.5


class DetectionPlan(Document):
    peak_divisor: Annotated[float, Field(gt=1)] = 2.5
    most_candidates: PositiveInt = 5
    lowest_peak: Annotated[float, Field(gt=0, le=1)] = 0.01
    smallest_lesion_mm3: NonNegativeFloat = 10.0
    uncalibrated_threshold: Fraction = 0.5


class _Header(Document):
    format_version: Literal[1] = 1
    preset: str = "default"
    budget: Literal["cpu", "gpu"] = "cpu"
    seed: NonNegativeInt = 0
    channels: tuple[Channel, ...] = ("t2w",)
    classes: tuple[ClassName, ...] = Field(("gland",), min_length=1)
    """The main network's outputs."""


class Plan(StagePlan, _Header):
    normalisation: dict[Channel, Normalisation]
    lesion_values: tuple[PositiveInt, ...] | None = None
    """The label values that count as lesion; null for all but 0."""
    diffusion: DiffusionPlan = DiffusionPlan()
    crop: CropPlan = CropPlan()
    guide: bool = True
    """Whether the main network sees the located gland as a channel."""
    prior: PriorPlan | None = None
    bundled_anatomy: bool = False
    """Whether the bundled model's gland and zones stand in for missing ones, in a case's crop and in the prior."""
    locator: LocatorPlan | None = None
    inference: InferencePlan = InferencePlan()
    detection: DetectionPlan = DetectionPlan()
    reasons: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_inputs_and_outputs(self) -> Self:
        if self.channels[:1] != ("t2w",) or len(set(self.channels)) < len(self.channels):
            raise ValueError("channels must start with t2w and name each channel once")
        if missing := set(self.channels) - set(self.normalisation):
            raise ValueError(f"normalisation lacks {', '.join(sorted(missing))}")
        if self.classes != tuple(name for name in CLASSES if name in self.classes):
            raise ValueError(f"classes must follow the order {', '.join(CLASSES)}, each once")
        if ("pz" in self.classes) != ("tz" in self.classes) or ("pz" in self.classes and "gland" not in self.classes):
            raise ValueError("classes pz and tz go together, and with gland")
        if self.network.output == "softmax" and "pz" in self.classes:
            raise ValueError("a softmax output covers background, gland and lesion; take pz and tz out of classes")
        if self.locator is None and (self.guide or self.prior or self.crop.size):
            raise ValueError("guide, prior and crop.size need a locator")
        return self

    def changed(self, values: Mapping[str, Any], reason: str) -> "Plan":
        """With other values for some dotted keys."""
        content = self.model_dump()
        for key, value in values.items():
            set_key(content, key, value)
        kept = {key: text for key, text in self.reasons.items() if not key.startswith(tuple(values))}
        return Plan.parse(content | {"reasons": kept | dict.fromkeys(values, reason)}, "the plan")

    @property
    def input_names(self) -> tuple[str, ...]:
        """The main network's input channels, in order."""
        return (*self.channels, *["guide"] * self.guide, *["prior"] * (self.prior is not None))

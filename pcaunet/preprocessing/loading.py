"""From a case's files to its channels. Planning and prediction both come through here."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from pcaunet.cohort.b_values import is_same_b
from pcaunet.cohort.case import Case
from pcaunet.cohort.dicom.study import DicomStudy, PassedOver
from pcaunet.errors import CaseError
from pcaunet.geometry import Volume
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.channel_checks import check_not_swapped, check_overlap
from pcaunet.preprocessing.diffusion import (
    ADC_FACTORS,
    HIGHEST_ADC,
    LOWEST_TISSUE_ADC,
    Decay,
    fit_decay,
    infer_adc_unit,
    tissue_values,
)
from pcaunet.preprocessing.sources import DiffusionImages, Image, diffusion_images, t2w_image
from pcaunet.scan import Channel, Scan

logger = logging.getLogger(__name__)


def load_scan(case: Case, channels: Sequence[Channel], diffusion: DiffusionPlan) -> Scan:
    """Reads only what the channels need. The T2W is always among them."""
    case.check()
    if case.dicom and case.dicom.problem and "t2w" not in case.images:
        raise CaseError(*case.dicom.problem)
    loader = _Loader(case, channels, diffusion)
    images: dict[Channel, Volume] = {"t2w": loader.t2w}
    high_b = None
    if "adc" in channels:
        images["adc"] = loader.adc()
    if "hbv" in channels:
        images["hbv"], high_b = loader.high_b()
    if case.dicom:
        loader.provenance["chosen"] = case.dicom.chosen_series()
        loader.provenance["passed_over"] = [series.model_dump() for series in loader.passed_over(case.dicom)]
    warnings = tuple(dict.fromkeys(loader.warnings))
    return Scan(case_id=case.case_id, images=images, warnings=warnings, provenance=loader.provenance, high_b=high_b)


def describe_diffusion(cases: Sequence[Case], high_b: float) -> tuple[DiffusionPlan, str]:
    """One way to make ADC and high-b that suits the whole cohort, and the reason. It reads no voxel."""
    offers = []
    for case in cases:
        with suppress(CaseError):  # load_scan reports it.
            offers.append(diffusion_images(case))
    offers = [offer for offer in offers if offer.adc or offer.high_b or offer.dwi]
    if not offers:
        return DiffusionPlan(high_b=high_b), "No case has diffusion images."
    counts = Counter(fit=0)
    for offer in offers:
        counts.update(fit=offer.can_fit, adc=bool(offer.adc), hbv=bool(offer.given_high_b(high_b)))
    fitted, synthesised = (counts["fit"] == len(offers) > counts[channel] for channel in ("adc", "hbv"))
    reason = (
        f"Of {len(offers)} cases with diffusion images, {counts['adc']} have an ADC map, {counts['hbv']} a high-b "
        f"image at b = {high_b:g} s/mm² or of unstated b, and {counts['fit']} several b-values to fit. "
        f"ADC is {'fitted in every case' if fitted else 'the given map, or a fit where there is none'}. "
        f"High-b is {'synthesised in every case' if synthesised else 'the given image, or else synthesised'}."
    )
    plan = DiffusionPlan(
        adc_source="fitted" if fitted else "given", hbv_source="synthesised" if synthesised else "given", high_b=high_b
    )
    return plan, reason


class _Loader:
    """Reads each of a case's images once, and notes how each channel was made."""

    def __init__(self, case: Case, channels: Sequence[Channel], plan: DiffusionPlan) -> None:
        self.case, self.channels, self.plan = case, channels, plan
        self.warnings = list(case.dicom.warnings if case.dicom else ())
        self.provenance: dict[str, Any] = {}
        self._volumes: dict[Image, Volume] = {}

    @cached_property
    def t2w(self) -> Volume:
        image = t2w_image(self.case)
        if image is None:
            raise self._missing("T2W", "a t2w image")
        self.provenance["t2w"] = {"made": "given", **image.record()}
        return self._read(image)

    def adc(self) -> Volume:
        is_fitted = self.plan.adc_source == "fitted" and not self._is_named("adc")
        if self._offer.can_fit and (is_fitted or self._offer.adc is None):
            self.provenance["adc"] = {"made": "fitted", **self._fit_record()}
            return self._fit.adc
        if self._offer.adc is None:
            raise self._missing("ADC", "an adc image, or dwi with at least two b-values")
        if self.plan.adc_source == "fitted":
            self.warnings.append("ADC cannot be fitted as the plan has it; the given map is used")
        adc, unit = self._given_adc(self._offer.adc)
        self.provenance["adc"] = {"made": "given", "unit": unit, **self._offer.adc.record()}
        return adc

    def high_b(self) -> tuple[Volume, float | None]:
        """The image and its b-value."""
        wanted, offer = self.plan.high_b, self._offer
        given = offer.given_high_b(wanted)
        may_make = not self._is_named("hbv")
        if may_make and offer.can_fit and (self.plan.hbv_source == "synthesised" or given is None):
            self.provenance["hbv"] = {"made": "synthesised", "b_value": wanted, **self._fit_record()}
            return self._fit.at(wanted), wanted
        # Going down in b would amplify noise, most of all in fluid.
        lower = [image for image in (*offer.high_b, *offer.dwi.values()) if _is_below(image, wanted)]
        if may_make and given is None and offer.adc and lower:
            return self._extrapolated(max(lower, key=lambda image: image.b_value or 0.0), offer.adc), wanted
        image = given or min(offer.high_b, key=lambda image: abs((image.b_value or np.inf) - wanted), default=None)
        if image is None:
            raise self._missing("high-b", "an hbv image, or dwi with at least two b-values")
        if given is None or self.plan.hbv_source == "synthesised":
            found = "an unknown b-value" if image.b_value is None else f"b = {image.b_value:g}"
            self.warnings.append(
                f"the high-b image cannot be synthesised at the plan's b = {wanted:g} s/mm²; "
                f"the given image, at {found}, is used"
            )
        self.provenance["hbv"] = {"made": "given", **image.record()}
        return self._read_diffusion(image), image.b_value

    def passed_over(self, study: DicomStudy) -> list[PassedOver]:
        """With the maps that suited the study but not the plan."""
        read = {image.stack.series for image in self._volumes if image.stack}
        unused = [(study.adc, "the plan fits ADC")] * ("adc" in self.channels)
        for stack in study.high_b * ("hbv" in self.channels):
            at = "" if stack.b_value is None else f"it is at b = {stack.b_value:g}, and "
            unused.append((stack, f"{at}high-b is {self.provenance['hbv']['made']} for b = {self.plan.high_b:g}"))
        return [
            *study.passed_over,
            *(
                PassedOver(series=one.series, description=one.description, reason=reason)
                for one, reason in unused
                if one and one.series not in read
            ),
        ]

    def _is_named(self, channel: Channel) -> bool:
        """A series that the user names is used as it is."""
        return self.case.dicom is not None and channel in self.case.options.series

    def _extrapolated(self, start: Image, adc_image: Image) -> Volume:
        signal, (adc, _) = self._read_diffusion(start), self._given_adc(adc_image)
        self.provenance["hbv"] = {"made": "synthesised", "b_value": self.plan.high_b, "from_adc_and": start.record()}
        return Decay(adc.resampled(signal.grid), signal.array, start.b_value or 0.0).at(self.plan.high_b)

    @cached_property
    def _offer(self) -> DiffusionImages:
        return diffusion_images(self.case)

    @cached_property
    def _fit(self) -> Decay:
        images = list(self._offer.dwi.values())
        volumes = [self._read_diffusion(image) for image in images]
        grid = min((volume.grid for volume in volumes), key=lambda grid: float(np.prod(grid.extent_mm)))
        if not all(volume.grid.matches(grid) for volume in volumes):
            self.warnings.append("the b-values cover different grids; they were fitted on the smallest")
        decay = fit_decay([volume.resampled(grid) for volume in volumes], list(self._offer.dwi))
        median, top = tissue_values(decay.adc)
        if top < LOWEST_TISSUE_ADC or median >= HIGHEST_ADC:
            raise CaseError(
                f"the signal does not fall with b as in tissue: the fit gives a median ADC of {median:.0f}e-6 mm²/s",
                "Check that the b-values are in s/mm² and in the images' order, and that the images share one scale.",
                images[0].path,
            )
        return decay

    def _fit_record(self) -> dict[str, Any]:
        stack = next(iter(self._offer.dwi.values())).stack
        series = {"series": stack.series, "description": stack.description} if stack else {}
        return {**series, "fitted_b_values": list(self._offer.dwi)}

    def _given_adc(self, image: Image) -> tuple[Volume, str]:
        """In our unit, and the unit that it had."""
        adc = self._read_diffusion(image)
        if "hbv" in self.case.images and "hbv" in self.channels:
            self.warnings += check_not_swapped(self.t2w, adc, self._read_diffusion(self._offer.high_b[0]), image.path)
        unit, (median, _) = self.case.options.adc_unit or infer_adc_unit(adc), tissue_values(adc)
        if unit is None:
            raise CaseError(
                f"the ADC map's median of {median:.3g} is not that of tissue in any usual unit",
                "Check that it is the ADC map, not a weighted image. If it is, state its unit with --adc-unit.",
                image.path,
            )
        if not LOWEST_TISSUE_ADC <= (median := median * ADC_FACTORS[unit]) < HIGHEST_ADC:
            self.warnings.append(f"the median ADC is {median:.3g}e-6 mm²/s, which is unlike tissue; check its unit")
        logger.debug("case %s: the ADC unit is %s", self.case.case_id, unit)
        return adc.with_array(adc.array * np.float32(ADC_FACTORS[unit])), unit

    def _read(self, image: Image) -> Volume:
        if image not in self._volumes:
            self._volumes[image], warnings = image.read()
            self.warnings += warnings
        return self._volumes[image]

    def _read_diffusion(self, image: Image) -> Volume:
        volume = self._read(image)
        check_overlap(self.t2w.grid, volume.grid, image.path)
        return volume

    def _missing(self, channel: str, needed: str) -> CaseError:
        if self.case.dicom is None:
            return CaseError(f"the {channel} channel is missing", f"Give the case {needed}.")
        reasons = "".join(f"; {series}" for series in self.case.dicom.passed_over)
        return CaseError(
            f"the DICOM study has no series that gives the {channel} channel{reasons}",
            "Export the missing series, or name the right one with --series.",
        )


def _is_below(image: Image, b_value: float) -> bool:
    return image.b_value is not None and image.b_value < b_value and not is_same_b(image.b_value, b_value)

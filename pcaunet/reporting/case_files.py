"""The files in a case's folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pcaunet import __version__
from pcaunet.cohort.case import Case, is_dicom
from pcaunet.cohort.images import write_image
from pcaunet.errors import PcaunetError
from pcaunet.geometry import Volume
from pcaunet.inference.model_set import ModelSet
from pcaunet.prediction import Prediction
from pcaunet.reporting.summary import summarise_case, summarise_failure

DICOM_KINDS: tuple[Literal["seg", "rtstruct"], ...] = ("seg", "rtstruct")
_EXTRA_MAPS = ("uncertainty", "prior")
_SCORE_IMAGES = ("lesions", "detection_map")


@dataclass(frozen=True)
class CaseFiles:
    model_set: ModelSet
    masks_only: bool
    dicom: tuple[Literal["seg", "rtstruct"], ...]

    @classmethod
    def choose(cls, model_set: ModelSet, masks_only: bool, dicom: Sequence[str] | str) -> Self:
        kinds = (dicom if isinstance(dicom, str) else " ".join(dicom)).replace(",", " ").lower().split()
        if unknown := [kind for kind in kinds if kind not in DICOM_KINDS]:
            raise PcaunetError(f"'{unknown[0]}' is no DICOM object that can be written. Pass --dicom seg rtstruct.")
        return cls(model_set, masks_only, tuple(kind for kind in DICOM_KINDS if kind in kinds))

    def check(self, cases: Sequence[Case]) -> None:
        if self.dicom and not any(map(_is_from_dicom, cases)):
            raise PcaunetError(
                "DICOM objects must refer to a T2W series, and no case has its T2W as DICOM. "
                "Give the DICOM studies as the cohort, or leave out --dicom."
            )

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]:
        simulated = case.simulated or self.model_set.simulated
        uncalibrated = prediction.detection is not None and not prediction.detection.calibrated
        for name, volume in self._images(prediction):
            marks = {"SIMULATED": simulated, "uncalibrated": uncalibrated and name in _SCORE_IMAGES}
            words = [*filter(marks.get, marks), f"pcaunet {__version__}", "research use only"]
            write_image(prediction.on_t2w(volume), folder / f"{name}.nii.gz", "; ".join(words))
        warnings = self._write_dicom(case, prediction, folder, simulated) if self.dicom else ()
        summary = summarise_case(prediction, case, self.model_set, warnings=warnings)
        if not self.masks_only:
            from pcaunet.reporting.report import write_report

            write_report(prediction, summary, folder / "report.html")
        return summary.model_dump(mode="json")

    def describe_failure(self, case: Case, message: str) -> dict[str, Any]:
        return summarise_failure(case.case_id, message, self.model_set).model_dump(mode="json")

    def _images(self, prediction: Prediction) -> Iterator[tuple[str, Volume]]:
        images = {"gland": prediction.gland, "zones": prediction.zones}
        if detection := prediction.detection:
            images |= {"lesions": detection.lesions, "detection_map": detection.detection_map}
        if not self.masks_only:
            images["lesion_probability"] = prediction.probabilities.get("lesion")
        # What a hook adds was asked for by name.
        images |= {name: one for name, one in prediction.maps.items() if not (self.masks_only and name in _EXTRA_MAPS)}
        return ((name, volume) for name, volume in images.items() if volume)

    def _write_dicom(self, case: Case, prediction: Prediction, folder: Path, simulated: bool) -> Sequence[str]:
        """Returns warnings."""
        if not _is_from_dicom(case):
            return ["no DICOM object was written, since the T2W that it would refer to is not DICOM"]
        from pcaunet.reporting.dicom_export import write_dicom

        write_dicom(prediction, case, self.dicom, folder, model_identity=self.model_set.identity, simulated=simulated)
        return []


def _is_from_dicom(case: Case) -> bool:
    return is_dicom(case.images["t2w"].path) if "t2w" in case.images else case.dicom is not None

"""The baseline that a detector must beat: a threshold on smoothed ADC within the dilated reference gland.

Its settings are chosen by AP on development.csv. The maps of test.csv go to PAINTED/baseline/<case>/.

    python benchmarks/adc_baseline.py PAINTED
"""

import argparse
import csv
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from pcaunet.cohort.images import write_image
from pcaunet.evaluation.scoring import CaseScore, score_case, summarise
from pcaunet.files import write_json
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.parallel import in_threads
from pcaunet.preprocessing.diffusion import HIGHEST_ADC
from pcaunet.scan import Labels
from pcaunet.simulation.shapes import blurred, extent_zyx, grid_of, window_around

CHOICES = {
    "sigma_mm": (1.25, 2.0, 3.0),
    "margin_mm": (0, 2, 4),
    "threshold": (1075, 1150, 1225, 1300),
    "smallest_ml": (0.1, 0.3),
}


@dataclass(frozen=True)
class Crop:
    """One case around its gland and lesions."""

    case_id: str
    whole: Grid
    adc: Volume
    lesion: Volume
    from_gland_mm: Array

    @classmethod
    def read(cls, folder: Path, row: dict) -> "Crop":
        adc, gland, lesion = (Volume.from_sitk(sitk.ReadImage(folder / row[key])) for key in ("adc", "gland", "lesion"))
        window = window_around(gland.grid, extent_zyx(gland.array | lesion.array), 6)
        grid = grid_of(window, gland.grid)
        distance_mm = ndimage.distance_transform_edt(gland.array[window] == 0, grid.spacing_mm[::-1])
        placed = adc.resampled(grid, fill=HIGHEST_ADC / 2)
        return cls(row["case_id"], gland.grid, placed, Volume(lesion.array[window], grid), distance_mm)

    def detection_map(self, sigma_mm: float, margin_mm: float, threshold: float, smallest_ml: float) -> Volume:
        """Each region below the threshold, scored by its lowest ADC."""
        adc = blurred(self.adc.array, self.adc.grid, sigma_mm)
        dark = (adc < threshold) & (self.from_gland_mm <= margin_mm)
        regions, count = ndimage.label(dark, np.ones((3, 3, 3)))
        scores = np.zeros(count + 1, np.float32)
        np.maximum.at(scores, regions[dark], 1 - adc[dark] / HIGHEST_ADC)
        scores[np.bincount(regions[dark], minlength=count + 1) * self.adc.grid.voxel_ml < smallest_ml] = 0
        return self.adc.with_array(scores[regions])

    def score(self, detection_map: Volume) -> CaseScore:
        positive, labels = bool(self.lesion.array.any()), Labels(lesion=self.lesion)
        return score_case(self.case_id, self.case_id, labels, positive, detection_map=detection_map, simulated=True)


def read_crops(manifest: Path) -> list[Crop]:
    with manifest.open(newline="") as file:
        return list(in_threads(partial(Crop.read, manifest.parent), list(csv.DictReader(file)), manifest.name))


def figures(crops: list[Crop], settings: dict, bootstraps: int = 0) -> dict:
    scores = [crop.score(crop.detection_map(**settings)) for crop in crops]
    detection = summarise(scores, bootstraps=bootstraps).figures["detection"]
    return {name: detection[name] for name in ("ap", "auroc")}


def choose(crops: list[Crop]) -> dict:
    trials = [dict(zip(CHOICES, values, strict=True)) for values in product(*CHOICES.values())]
    results = in_threads(lambda settings: figures(crops, settings)["ap"]["value"], trials, "choosing")
    return trials[np.argmax(list(results))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("painted", type=Path, help="the folder that paint_picai.py wrote")
    parser.add_argument("--development-only", action="store_true", help="leave the test set unread")
    arguments = parser.parse_args()
    development = read_crops(arguments.painted / "development.csv")
    settings = choose(development)
    result = {"simulated": True, "settings": settings, "development": figures(development, settings, 1000)}
    if not arguments.development_only:
        out, test = arguments.painted / "baseline", read_crops(arguments.painted / "test.csv")
        for crop in test:
            detection_map = crop.detection_map(**settings).resampled(crop.whole, "nearest")
            write_image(detection_map, out / crop.case_id / "detection_map.nii.gz")
        result["test"] = figures(test, settings, 1000)
        write_json(out / "baseline.json", result)
    print(*(f"{name}: {value}" for name, value in result.items()), sep="\n")


if __name__ == "__main__":
    main()

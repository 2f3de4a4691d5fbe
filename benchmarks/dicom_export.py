"""Reads our SEG and RTSTRUCT back with other libraries, and checks them with dciodvfy.

    python benchmarks/dicom_export.py DATA PEER_PYTHON

PEER_PYTHON is an interpreter that has rt-utils. The structures are PI-CAI's masks of the two PROSTATEx studies, and a
made-up lesion with a hole and a one-voxel island.
"""

import argparse
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import highdicom as hd
import numpy as np
from pydicom import Dataset, dcmread
from registration import PICAI_IDS

from pcaunet.cohort.case import Case, Source
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_header, read_volume
from pcaunet.geometry import Array, Volume
from pcaunet.plan import DiffusionPlan
from pcaunet.prediction import Detection, Prediction
from pcaunet.preprocessing.loading import load_scan
from pcaunet.reporting.dicom_export import write_dicom

PEER = """
import sys, numpy
from rt_utils import RTStructBuilder
structures = RTStructBuilder.create_from(sys.argv[1], sys.argv[2])
numpy.save(sys.argv[3], [structures.get_roi_mask_by_name(name) for name in structures.get_roi_names()])
"""


def labelled(case: Case, labels: Path) -> tuple[Prediction, list[Array]]:
    scan, masks = load_scan(case, ["t2w"], DiffusionPlan()), []
    for kind in ("gland", "zones", "lesion"):
        source = Source(path=next((labels / kind).glob(f"{PICAI_IDS[case.case_id]}*")))
        header = read_header(source)
        masks.append(Volume(read_volume(source, header), header.grid).resampled(scan.t2w.grid, "nearest"))
    gland, zones, lesion = masks
    numbers = (lesion.array > 0).astype(np.uint8)
    count = int(numbers.max()) + 1
    numbers[3:5, 100:112, 100:112] = numbers[3, 120, 120] = count
    numbers[3, 104:107, 104:107] = 0
    detection = Detection(candidates=lesion.with_array(numbers), scores=(1.0,) * count, threshold=0.5, calibrated=False)
    expected = [gland.array > 0, zones.array == 1, zones.array == 2, *(numbers == n + 1 for n in range(count))]
    return Prediction(
        scan=scan, grid=gland.grid, probabilities={}, gland=gland, zones=zones, detection=detection
    ), expected


def dice(first: Array, second: Array) -> float:
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


def area_mm2(contour: Dataset) -> float:
    points = np.reshape(contour.ContourData, (-1, 3))
    return float(np.linalg.norm(np.cross(points, np.roll(points, 1, 0)).sum(0))) / 2


def errors(path: Path) -> set[str]:
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
    return {line for line in report.splitlines() if line.startswith("Error")}


def report(case: Case, data: Path, peer_python: str, out: Path) -> None:
    prediction, expected = labelled(case, data / "picai_labels")
    start = time.process_time()
    seg, rtstruct = write_dicom(prediction, case, ["seg", "rtstruct"], out, model_identity="none", simulated=False)
    print(f"{case.case_id}: written in {time.process_time() - start:.2f} s of CPU")
    files, grid = case.dicom.t2w.files(), prediction.grid
    headers = sorted(map(dcmread, files), key=lambda header: grid.axes[:, 2] @ header.ImagePositionPatient)
    from_seg = hd.seg.segread(seg).get_pixels_by_source_instance([header.SOPInstanceUID for header in headers])
    subprocess.run([peer_python, "-c", PEER, files[0].parent, rtstruct, out / "masks.npy"], check=True)
    from_rtstruct, dataset = np.moveaxis(np.load(out / "masks.npy"), -1, 1), dcmread(rtstruct)
    for index, mask in enumerate(expected):
        enclosed_ml = sum(map(area_mm2, dataset.ROIContourSequence[index].ContourSequence)) * grid.spacing_mm[2] / 1000
        print(
            f"  {dataset.StructureSetROISequence[index].ROIName}, {mask.sum() * grid.voxel_ml:.2f} mL: Dice "
            f"{dice(mask, from_seg[..., index] > 0):.4f} in highdicom, {dice(mask, from_rtstruct[index]):.4f} in "
            f"rt-utils; enclosed volume {enclosed_ml / (mask.sum() * grid.voxel_ml) - 1:+.2%}"
        )
    for path in (seg, rtstruct):
        print(f"  {path.name}: errors that the source lacks: {sorted(errors(path) - errors(files[0])) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer_python")
    arguments = parser.parse_args()
    for case in find_cases(arguments.data / "dicom" / "prostatex"):
        with TemporaryDirectory() as out:
            report(case, arguments.data, arguments.peer_python, Path(out))


if __name__ == "__main__":
    main()

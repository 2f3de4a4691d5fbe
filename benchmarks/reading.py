"""Reading scans and writing masks, beside SimpleITK: python benchmarks/reading.py DATA"""

import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from pcaunet.cohort.case import Source
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_image, write_image
from pcaunet.cohort.labels import read_labels
from pcaunet.parallel import in_threads


def timed(name, function, items):
    wall, cpu = time.perf_counter(), time.process_time()
    for item in items:
        function(item)
    wall_ms, cpu_ms = (1000 * s / len(items) for s in (time.perf_counter() - wall, time.process_time() - cpu))
    print(f"{name:<42}{wall_ms:8.1f} ms wall {cpu_ms:8.1f} ms CPU")


def itk_read(source):
    return sitk.GetArrayFromImage(sitk.ReadImage(source.path)).astype(np.float32)


def main(data, scratch):
    cases = find_cases(data / "promise12" / "all.csv")
    scans = [case.images["t2w"] for case in cases]
    as_mha = [Source(path=scratch / f"{index}.mha") for index in range(len(scans))]
    for scan, copy in zip(scans, as_mha, strict=True):
        sitk.WriteImage(sitk.ReadImage(scan.path), copy.path, useCompression=True)
    for name, sources in ((".nii.gz", scans), (".mha", as_mha)):
        timed(f"read a {name} scan", read_image, sources)
        timed(f"read a {name} scan, SimpleITK", itk_read, sources)
    timed(f"read all {len(scans)} scans in threads", lambda some: sum(1 for _ in in_threads(read_image, some)), [scans])
    masks = [read_labels(case, None).gland for case in cases]
    timed("write a mask", partial(write_image, path=scratch / "ours.nii.gz"), masks)
    timed("write a mask, SimpleITK", lambda mask: sitk.WriteImage(mask.to_sitk(), scratch / "itks.nii.gz"), masks)
    timed("list PI-CAI's 1,500 cases", find_cases, [data / "picai_labels"])
    timed("read a PI-CAI case's four masks", partial(read_labels, grid=None), find_cases(data / "picai_labels")[:40])


if __name__ == "__main__":
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    with TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))

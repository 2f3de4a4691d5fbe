"""Predictions made from shapes of known size, a model that is only its card, and a headless browser."""

import shutil
from contextlib import contextmanager
from functools import cache
from itertools import permutations, product

import numpy as np
import pytest

from pcaunet.cohort.case import Case
from pcaunet.geometry import Grid, Volume
from pcaunet.inference.model_set import ModelSet
from pcaunet.model import Card, Member, MemberRecord, Model
from pcaunet.plan import NetworkPlan, Plan
from pcaunet.planning.fingerprint import make_fingerprint
from pcaunet.prediction import Detection, Prediction
from pcaunet.preprocessing.measuring import measure_scan
from pcaunet.reporting.summary import summarise_case
from pcaunet.scan import PZ, TZ, Scan

CENTRE_MM = np.array([12.0, -20.0, 33.0])
GRID = Grid((1, 1, 1), (1.0, 1.0, 1.0)).centred(CENTRE_MM, (90, 70, 30), (0.8, 0.9, 2.0))
GLAND_RADII_MM = (24, 19, 21)
ALL_AXES = [np.eye(3)[:, order] * signs for order in permutations(range(3)) for signs in product((1, -1), repeat=3)]


@cache
def offsets_mm(grid):
    return grid.position_mm(np.moveaxis(np.indices(grid.shape_zyx), 0, -1)) - CENTRE_MM


@cache
def ellipsoid(grid, centre_mm, radii_mm):
    """Its centre is counted from the gland's."""
    return (((offsets_mm(grid) - centre_mm) / radii_mm) ** 2).sum(-1) <= 1


def phantom(lesions=(), *, grid=GRID, axes=None, gland_radii_mm=GLAND_RADII_MM, case_id="phantom"):
    """An ellipsoid whose back half is PZ. Each lesion is a centre and radii: dark on ADC, and bright on high-b."""
    gland = ellipsoid(grid, 0, gland_radii_mm)
    numbers = np.zeros(grid.shape_zyx, np.uint8)
    for number, lesion in enumerate(lesions, 1):
        numbers[ellipsoid(grid, *lesion)] = number

    def volume(array, dtype=np.float32):
        made = Volume(array.astype(dtype), grid)
        return made if axes is None else made.turned_towards(axes)

    found = numbers > 0
    images = {"t2w": 100 + 200 * gland - 150 * found, "adc": 1400 - 700 * found, "hbv": 20 + 200 * found}
    images = {name: volume(array) for name, array in images.items()}
    scores = tuple(0.9 - 0.1 * number for number in range(len(lesions)))
    return Prediction(
        scan=Scan(case_id=case_id, images=images, high_b=1400.0, diffusion_shift_mm=(0.0, 0.0, 0.0)),
        grid=images["t2w"].grid,
        probabilities={"gland": volume(gland), "lesion": volume(0.9 * found)},
        gland=volume(gland, np.uint8),
        zones=volume(gland * np.where(offsets_mm(grid)[..., 1] > 0, PZ, TZ), np.uint8),
        detection=Detection(candidates=volume(numbers, np.uint8), scores=scores, threshold=0.5, calibrated=False),
    )


def model_of(*predictions, simulated=False):
    """As if trained on these."""
    cases = [measure_scan(one.scan, one.gland) for one in predictions]
    network = NetworkPlan(widths=(2, 2), kernels=[(1, 1, 1)] * 2, strides=[(1, 1, 1)] * 2)
    plan = Plan(
        spacing_mm=(1, 1, 1), patch_size=(8, 8, 8), network=network, normalisation={"t2w": "zscore"}, guide=False
    )
    seen = tuple(case.scan_hash for case in cases)
    record = MemberRecord.model_construct(fold="all", seen_scans=seen, simulated=simulated)
    return Model(plan, Card(package_version="0", cohort=make_fingerprint(cases, {}).summary), (Member(None, record),))


def summary_of(prediction, model, psa=None):
    return summarise_case(prediction, Case(case_id=prediction.scan.case_id, patient="", psa=psa), ModelSet(model))


@contextmanager
def chromium():
    path = shutil.which("chromium")
    if path is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()

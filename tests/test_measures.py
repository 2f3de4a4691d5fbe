import csv
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from report_builders import ALL_AXES, CENTRE_MM, GLAND_RADII_MM, GRID, model_of, offsets_mm, phantom, summary_of
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from skimage.measure import find_contours

from pcaunet.geometry import Grid, Volume
from pcaunet.inference.model_set import ModelSet
from pcaunet.reporting.measures import axial_diameter_mm, measure_case
from pcaunet.reporting.summary import CaseSummary, summarise_failure, write_cohort_tables
from pcaunet.scan import PZ, TZ

LEFT_BACK = ((12, 9, 0), (8, 4, 6))
# Its longest axis runs through the slices, and must not count as its diameter.
RIGHT_FRONT = ((-8, -7, 9), (4, 5, 7))


def ellipsoid_ml(radii_mm):
    return 4 / 3 * np.pi * np.prod(radii_mm) / 1000


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("axes", ALL_AXES)
def test_shapes_of_known_size_match_closed_forms_in_every_axis_order(axes):
    measures = measure_case(phantom([LEFT_BACK, RIGHT_FRONT], axes=axes), psa=8.0)
    gland_ml = ellipsoid_ml(GLAND_RADII_MM)
    assert measures.gland_ml == pytest.approx(gland_ml, rel=0.01)
    assert (measures.pz_ml, measures.tz_ml) == pytest.approx((gland_ml / 2, gland_ml / 2), rel=0.01)
    assert measures.psa_density == pytest.approx(8 / gland_ml, rel=0.01)
    for lesion, (centre_mm, radii_mm) in zip(measures.lesions, (LEFT_BACK, RIGHT_FRONT), strict=True):
        assert lesion.volume_ml == pytest.approx(ellipsoid_ml(radii_mm), rel=0.04)
        assert lesion.diameter_mm == pytest.approx(2 * max(radii_mm[:2]), abs=0.8)
        centroid_mm = (lesion.centroid_x_mm, lesion.centroid_y_mm, lesion.centroid_z_mm)
        assert centroid_mm == pytest.approx(CENTRE_MM + centre_mm, abs=0.2)
        assert (lesion.adc_median, lesion.adc_p10) == (700, 700)
    assert [(one.side, one.level, one.zone, one.at_least_15_mm) for one in measures.lesions] == [
        ("left", "mid", "PZ", True),
        ("right", "base", "TZ", False),
    ]
    assert measures.lesions[1].sector == "right base TZa"


def test_oblique_slices_give_the_same_sizes_and_sides():
    turn = Rotation.from_euler("xz", (20, 8), degrees=True).as_matrix()
    grid = replace(GRID, direction=tuple(turn.ravel())).centred(CENTRE_MM, GRID.size_xyz, GRID.spacing_mm)
    (lesion,) = measure_case(phantom([((-11, 8, 0), (6, 6, 6))], grid=grid)).lesions
    assert lesion.volume_ml == pytest.approx(ellipsoid_ml((6, 6, 6)), rel=0.03)
    assert lesion.diameter_mm == pytest.approx(12, abs=0.9)
    assert lesion.side == "right"


@pytest.mark.parametrize("seed", range(5))
def test_diameter_is_the_longest_chord_of_scikit_images_contour(seed):
    array = np.random.default_rng(seed).random((3, 9, 12)) < 0.15
    contours = [np.concatenate(find_contours(np.pad(plane, 1), 0.5)) * (0.9, 0.4) for plane in array]
    expected = max(pdist(points).max() for points in contours)
    assert axial_diameter_mm(Volume(array, Grid((12, 9, 3), (0.4, 0.9, 3.0)))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("centre_mm", "zone", "sector"),
    [
        ((5, 13, 0), PZ, "left mid PZpm"),
        ((-17, 6, 0), PZ, "right mid PZpl"),
        ((17, -5, 0), PZ, "left mid PZa"),
        ((-4, 6, -14), PZ, "right apex PZpm"),
        ((6, 5, 13), TZ, "left base TZp"),
        ((-6, -9, 0), TZ, "right mid TZa"),
    ],
)
def test_sector_follows_zone_and_place(centre_mm, zone, sector):
    prediction = phantom([(centre_mm, (3, 3, 3))])
    prediction = replace(prediction, zones=prediction.gland.with_array(prediction.gland.array * zone))
    assert measure_case(prediction).lesions[0].sector == sector


def test_side_is_taken_from_the_gland_and_not_from_the_scanner():
    (lesion,) = measure_case(phantom([((-6, 8, 0), (3, 3, 3))])).lesions
    assert lesion.centroid_x_mm > 0
    assert (lesion.side, lesion.crosses_midline) == ("right", False)


def test_fractions_part_a_lesion_among_zones_and_outside():
    across, beyond = measure_case(phantom([((1, 0, 0), (6, 6, 6)), ((31, 5, 0), (3, 3, 3))])).lesions
    assert (across.pz_fraction, across.tz_fraction, across.outside_fraction) == (0.5, 0.5, 0)
    assert across.crosses_midline
    assert (beyond.zone, beyond.outside_fraction, beyond.sector, beyond.side) == ("outside", 1, None, "left")


def test_adc_is_read_by_position_from_its_own_grid_and_is_unknown_beyond_it():
    prediction = phantom([((10, 0, 0), (8, 8, 8)), ((-15, 0, 0), (3, 3, 3))])
    grid = GRID.centred(CENTRE_MM + np.array([15, 0, 0]), (61, 20, 12), (0.6, 2, 3))
    adc = Volume((1000 + 20 * offsets_mm(grid)[..., 0]).astype(np.float32), grid).turned_towards(ALL_AXES[29])
    scan = replace(prediction.scan, images={**prediction.scan.images, "adc": adc})
    covered, beyond = measure_case(replace(prediction, scan=scan)).lesions
    # A tenth of a ball lies more than 0.608 radii to one side.
    assert (covered.adc_median, covered.adc_p10) == pytest.approx((1200, 1200 - 20 * 8 * 0.608), abs=12)
    assert (beyond.adc_median, beyond.adc_p10) == (None, None)


def test_adc_voxels_that_the_scanner_left_at_zero_are_not_measured():
    prediction = phantom([LEFT_BACK])
    prediction.scan.images["adc"].array[..., ::3] = 0
    assert measure_case(prediction).lesions[0].adc_p10 == 700


def test_candidates_below_the_threshold_give_a_case_score_and_no_row():
    prediction = phantom([LEFT_BACK, RIGHT_FRONT])
    measures = measure_case(replace(prediction, detection=replace(prediction.detection, threshold=0.95)))
    assert (measures.lesion_count, measures.case_score, measures.lesions) == (0, 0.9, ())


def test_tables_keep_ids_as_text_numbers_as_numbers_and_unknowns_empty(tmp_path):
    model = model_of(phantom())
    summaries = [
        summary_of(phantom([RIGHT_FRONT], case_id="=1+1"), model, psa=5),
        summary_of(phantom(case_id="<b>x"), model),
        summary_of(replace(phantom(case_id="007"), detection=None, zones=None), model),
        summarise_failure("broken", 'the file is "empty",\nexport it again', ModelSet(model)),
    ]
    assert [CaseSummary.model_validate_json(one.to_json()) for one in summaries] == summaries
    write_cohort_tables(summaries, tmp_path)
    positive, negative, gland_only, failed = read_table(tmp_path / "cases.csv")
    assert [row["case_id"] for row in (positive, negative, gland_only)] == ["'=1+1", "<b>x", "007"]
    assert [row["lesion_count"] for row in (positive, negative, gland_only, failed)] == ["1", "0", "", ""]
    assert [row["seen_in_training"] for row in (positive, negative, failed)] == ["0", "1", ""]
    assert gland_only["case_score"] == gland_only["pz_ml"] == negative["psa_density"] == failed["gland_ml"] == ""
    assert float(positive["psa_density"]) == pytest.approx(5 / ellipsoid_ml(GLAND_RADII_MM), rel=0.01)
    assert (failed["status"], failed["message"], failed["model"]) == ("failed", summaries[3].message, model.identity)
    (lesion,) = read_table(tmp_path / "lesions.csv")
    assert (lesion["case_id"], float(lesion["centroid_y_mm"])) == ("'=1+1", pytest.approx(-27, abs=0.2))


def test_summaries_need_no_heavy_library():
    heavy = {"pandas", "matplotlib", "jinja2", "skimage", "torch"}
    code = f"import sys, pcaunet.reporting.summary; sys.exit({heavy} & set(sys.modules) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)

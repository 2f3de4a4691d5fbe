from dataclasses import replace

import numpy as np
import pytest
from report_builders import ALL_AXES, CENTRE_MM, GRID, model_of, phantom, summary_of

from pcaunet.geometry import Volume
from pcaunet.prediction import Prediction
from pcaunet.preprocessing.diffusion import Decay
from pcaunet.preprocessing.measuring import measure_scan
from pcaunet.reporting.index import compare_cohort
from pcaunet.reporting.quality import check_quality
from pcaunet.simulation.cohort import simulate_case

USUAL = phantom()
MODEL = model_of(USUAL)


def with_scan(prediction=USUAL, **changes):
    return replace(prediction, scan=replace(prediction.scan, **changes))


def with_adc(factor):
    adc = USUAL.scan.images["adc"]
    return with_scan(images={**USUAL.scan.images, "adc": adc.with_array(adc.array * factor)})


def spaced(spacing_mm):
    return phantom(grid=GRID.with_spacing(spacing_mm))


def simulated(seed):
    scan, labels = simulate_case(seed)
    return Prediction(scan=scan, grid=labels.gland.grid, probabilities={}, gland=labels.gland)


@pytest.mark.parametrize("axes", ALL_AXES[::7])
def test_a_scan_like_the_training_ones_passes_in_any_axis_order(axes):
    quality = check_quality(phantom(axes=axes, gland_radii_mm=(22, 18, 20)), [MODEL])
    assert quality.warnings == quality.flagged == ()
    assert quality.measures["gland_fill"] == pytest.approx(np.pi / 6, abs=0.03)


@pytest.mark.parametrize(
    ("make", "measure", "words"),
    [
        (lambda: spaced((1.4, 1.4, 2)), "t2w_in_plane_mm", "T2W pixel size is 1.4 mm, against their usual 0.85"),
        (lambda: spaced((0.8, 0.9, 4)), "t2w_slice_mm", "slice spacing is 4 mm"),
        (lambda: with_scan(high_b=800.0), "high_b", "is 800 s/mm², against their usual 1400"),
        (lambda: with_adc(0.75), "adc_median", "is 1050"),
        (lambda: with_scan(diffusion_shift_mm=(0, 4, 0)), "diffusion_shift_mm", "4.0 mm"),
        (lambda: phantom(gland_radii_mm=(10, 10, 10)), "gland_ml", "implausible"),
        (lambda: phantom(gland_radii_mm=(33, 11, 25)), "gland_elongation", "implausible"),
        (lambda: replace(USUAL, member_agreement=0.6), "member_agreement", "folds disagree"),
        (lambda: replace(USUAL, gland=USUAL.gland.with_array(0 * USUAL.gland.array)), "gland_ml", "0.0 mL"),
        (
            lambda: replace(USUAL, probabilities={"gland": USUAL.gland.with_array(0.55 * USUAL.gland.array)}),
            "gland_certainty",
            "0.71",
        ),
    ],
)
def test_each_shift_is_flagged_and_named(make, measure, words):
    quality = check_quality(make(), [MODEL])
    assert measure in quality.flagged
    assert words in " ".join(quality.warnings)


@pytest.mark.parametrize("axes", ALL_AXES[::11])
def test_a_gland_cut_by_the_scan_is_flagged_with_the_closed_form_section(axes):
    # The last slice lies at half the gland's radius, where its section is three quarters of the largest.
    grid = GRID.centred(CENTRE_MM - (0, 0, 9.5), (90, 70, 21), GRID.spacing_mm)
    quality = check_quality(phantom(grid=grid, axes=axes), [MODEL])
    assert quality.flagged == ("gland_at_edge",)
    assert quality.measures["gland_at_edge"] == pytest.approx(0.75, abs=0.02)


def test_one_freak_training_scan_does_not_make_every_scan_acceptable():
    model = model_of(*[USUAL] * 25, with_adc(3))
    assert check_quality(with_adc(1.5), [model]).flagged == ("adc_median",)


def test_a_scan_must_suit_every_model():
    quality = check_quality(USUAL, [MODEL, model_of(with_scan(high_b=2000.0))])
    assert quality.flagged == ("high_b",)
    assert quality.training["high_b"].median == 2000


def test_an_unstated_b_value_shows_in_the_image():
    prediction = simulated(3)
    scan, gland = prediction.scan, prediction.gland
    decay = Decay(scan.images["adc"], scan.images["hbv"].array, 1400)
    lower = replace(scan, images={**scan.images, "hbv": decay.at(800)}, high_b=None)
    drop = measure_scan(scan, gland).hbv_weighting - measure_scan(lower, gland).hbv_weighting
    assert drop == pytest.approx(600, abs=120)
    assert check_quality(replace(prediction, scan=lower), [model_of(prediction)]).flagged == ("hbv_weighting",)


def test_a_shift_is_measured_even_where_the_plan_does_not_register():
    prediction = simulated(4)
    motion = np.eye(4)
    motion[0, 3] = 6
    images = dict(prediction.scan.images)
    images |= {name: Volume(images[name].array, images[name].grid.moved(motion)) for name in ("adc", "hbv")}
    quality = check_quality(with_scan(prediction, images=images), [model_of(prediction)])
    assert quality.measures["diffusion_shift_mm"] == pytest.approx(6, abs=1.5)
    assert "the plan leaves them there" in " ".join(quality.warnings)


def test_a_summary_gathers_the_warnings_of_scan_prediction_and_quality_control():
    prediction = replace(with_scan(warnings=("of the scan",), high_b=800.0), warnings=("of the prediction",))
    first, second, third = summary_of(prediction, MODEL).warnings
    assert (first, second) == ("of the scan", "of the prediction")
    assert "b-value" in third


def test_a_cohort_is_shifted_when_it_moves_as_a_whole_and_not_for_a_few_odd_cases():
    usual, slight, far = (summary_of(with_adc(factor), MODEL) for factor in (1, 1.07, 1.5))

    def shifted(summaries):
        return [one.chart.measure for one in compare_cohort(summaries) if one.shifted]

    assert slight.warnings == ()
    assert shifted([slight] * 20) == shifted([usual] * 12 + [far] * 8) == ["adc_median"]
    assert shifted([usual] * 18 + [far] * 2) == []

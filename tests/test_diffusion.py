from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_builders import ADC, DWI_GRID, T2W, T2W_GRID, only_case, signal

from pcaunet.cohort.case import Case, ReadOptions, Source
from pcaunet.cohort.images import write_image
from pcaunet.errors import CaseError
from pcaunet.geometry import Volume
from pcaunet.plan import DiffusionPlan
from pcaunet.preprocessing.diffusion import fit_decay
from pcaunet.preprocessing.loading import describe_diffusion, load_scan
from pcaunet.scan import CHANNELS
from pcaunet.simulation.cohort import simulate_case

PLAN = DiffusionPlan()


@pytest.fixture
def source(tmp_path):
    def write(array, grid=DWI_GRID, **fields):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nii"
        write_image(Volume(np.asarray(array, np.float32), grid), path)
        return Source(path=path, **fields)

    return write


@pytest.fixture
def case(source):
    def build(dwi=(), adc_unit=None, **images):
        images.setdefault("t2w", source(T2W, T2W_GRID))
        return Case(case_id="a", patient="a", images=images, dwi=dwi, options=ReadOptions(adc_unit=adc_unit))

    return build


def four_d(folder, b_values, listed):
    volumes = [Volume(signal(b_value).astype(np.float32), DWI_GRID).to_sitk() for b_value in b_values]
    sitk.WriteImage(sitk.JoinSeries(volumes), folder / "dwi.nii.gz")
    (folder / "dwi.bval").write_text(listed)
    return [Source(path=folder / "dwi.nii.gz")]


def test_the_fit_is_least_squares_on_the_logarithm():
    b_values = [50, 400, 800]
    noisy = np.array([signal(b) for b in b_values]) * np.random.default_rng(0).uniform(0.9, 1.1, (3, *ADC.shape))
    slope, log_s0 = np.polyfit(b_values, np.log(noisy).reshape(3, -1), 1)
    decay = fit_decay([Volume(image, DWI_GRID) for image in noisy], b_values)
    np.testing.assert_allclose(decay.adc.array.ravel(), -1e6 * slope, atol=0.05)
    np.testing.assert_allclose(decay.at(1400).array.ravel(), np.exp(log_s0 + 1400 * slope), rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_zeros_and_rising_signal_give_bounded_maps_at_any_scale(scale):
    low, high = np.full((2, *ADC.shape), 100.0)
    low.flat[:3], high.flat[:3] = (0, 100, 50), (5, 0, 200)
    decay = fit_decay([Volume(image * scale, DWI_GRID) for image in (low, high)], [0, 800])
    assert decay.adc.array.flat[:3].tolist() == [0, 4000, 0]
    np.testing.assert_allclose(decay.at(1400).array.flat[:3] / scale, [0, 0, 100], atol=0.1)


def test_a_4d_file_and_a_file_for_each_b_value_give_the_closed_form(tmp_path, case, source):
    separate = [source(signal(b_value), b_value=b_value) for b_value in (800, 50)]
    for dwi in (four_d(tmp_path, (800, 0, 400, 800), "801 0 400 799\n"), separate):
        scan = load_scan(case(dwi), CHANNELS, DiffusionPlan(high_b=2000))
        np.testing.assert_allclose(scan.images["adc"].array, ADC, rtol=2e-3)
        np.testing.assert_allclose(scan.images["hbv"].array, signal(2000), rtol=1e-2)
        assert scan.high_b == 2000 and all(image.array.dtype == np.float32 for image in scan.images.values())


@pytest.mark.parametrize(("listed", "cause"), [("800 400 0", "does not fall with b"), ("0 800", "2 b-values for 3")])
def test_b_values_that_do_not_suit_the_images_are_refused(tmp_path, case, listed, cause):
    with pytest.raises(CaseError, match=cause):
        load_scan(case(four_d(tmp_path, (0, 400, 800), listed)), CHANNELS, PLAN)


@pytest.mark.parametrize(("unit", "factor"), [("1e-6", 1), ("1e-3", 1e-3), ("mm2/s", 1e-6), ("m2/s", 1e-12)])
def test_the_adc_unit_is_inferred(case, source, unit, factor):
    scan = load_scan(case(adc=source(ADC * factor)), ["t2w", "adc"], PLAN)
    np.testing.assert_allclose(scan.images["adc"].array, ADC, rtol=1e-5)
    assert scan.provenance["adc"]["unit"] == unit and not scan.warnings


def test_an_adc_unlike_tissue_is_refused_unless_its_unit_is_stated(case, source):
    with pytest.raises(CaseError, match="--adc-unit"):
        load_scan(case(adc=source(ADC / 30)), ["t2w", "adc"], PLAN)
    scan = load_scan(case(adc=source(ADC / 30), adc_unit="1e-6"), ["t2w", "adc"], PLAN)
    assert scan.images["adc"].array.max() < 60 and "unlike tissue" in scan.warnings[0]


def verdict(case):
    try:
        return " ".join(load_scan(case, CHANNELS, PLAN).warnings)
    except CaseError as error:
        return str(error)


def check_swaps(scan, case, source):
    t2w, adc, hbv = scan.images.values()
    given = {"t2w": source(t2w.array, t2w.grid)}
    for median in (0.02, 1, 10, 200, 1200, 30_000):
        pair = source(adc.array, adc.grid), source(hbv.array * median / hbv.array.mean(), hbv.grid)
        assert verdict(case(adc=pair[0], hbv=pair[1], **given)) == ""
        assert "swapped" in verdict(case(adc=pair[1], hbv=pair[0], **given))


@pytest.mark.parametrize("seed", range(3))
def test_swapped_channels_are_caught_at_any_intensity_scale(case, source, seed):
    check_swaps(simulate_case(seed, small=True)[0], case, source)


@pytest.mark.parametrize("name", ["ProstateX-0000", "ProstateX-0001"])
@pytest.mark.parametrize("high_b", [1000, 2000])
def test_swapped_real_channels_are_caught(real_data, case, source, name, high_b):
    study = only_case(real_data / "dicom" / "prostatex" / name)
    check_swaps(load_scan(study, CHANNELS, DiffusionPlan(high_b=high_b)), case, source)


def test_missing_doubled_and_distant_channels_are_refused(case, source):
    assert "high-b channel is missing" in verdict(case(adc=source(ADC)))
    assert "are the same" in verdict(case(adc=source(ADC), hbv=source(ADC)))
    assert "overlaps the T2W by only 0%" in verdict(case(adc=source(ADC, replace(DWI_GRID, origin_mm=(0, 0, 150)))))


def test_only_what_the_channels_need_is_read(tmp_path, case):
    absent = Source(path=tmp_path / "absent.nii")
    assert list(load_scan(case([absent], adc=absent), ["t2w"], PLAN).images) == ["t2w"]


def test_high_b_is_extrapolated_upwards_with_the_adc_but_never_down(case, source):
    scan = load_scan(case(adc=source(ADC), hbv=source(signal(800), b_value=800)), CHANNELS, PLAN)
    np.testing.assert_allclose(scan.images["hbv"].array, signal(1400), rtol=1e-5)
    scan = load_scan(case(adc=source(ADC), hbv=source(signal(2000), b_value=2000)), CHANNELS, PLAN)
    assert scan.high_b == 2000 and "cannot be synthesised" in scan.warnings[0]


def test_the_plan_records_one_way_for_the_cohort_and_loading_follows_it(case, source):
    dwi = [source(signal(b_value), b_value=b_value) for b_value in (50, 800)]
    raw, both, maps = case(dwi), case(dwi, adc=source(ADC + 100)), case(adc=source(ADC), hbv=source(signal(900)))
    assert describe_diffusion([maps, raw], 1400)[0] == PLAN
    assert describe_diffusion([both], 1400)[0] == DiffusionPlan(hbv_source="synthesised")
    plan, reason = describe_diffusion([raw, both], 1500)
    assert (
        plan == DiffusionPlan(adc_source="fitted", hbv_source="synthesised", high_b=1500) and "1 have an ADC" in reason
    )
    np.testing.assert_allclose(load_scan(both, CHANNELS, plan).images["adc"].array, ADC, atol=0.1)
    np.testing.assert_allclose(load_scan(both, CHANNELS, PLAN).images["adc"].array, ADC + 100)
    assert [("cannot be" in warning) for warning in load_scan(maps, CHANNELS, plan).warnings] == [True, True]

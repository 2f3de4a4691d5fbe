from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from pcaunet.cohort.find import find_cases
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import PcaunetError
from pcaunet.geometry import Grid
from pcaunet.scan import CHANNELS, PZ, TZ, Labels
from pcaunet.simulation.cohort import simulate_case, simulate_cohort
from pcaunet.simulation.gland import EASY, HARD
from pcaunet.simulation.scanner import paint
from pcaunet.simulation.shapes import texture
from pcaunet.simulation.tissue import PERIPHERAL


def on_t2w(scan, channel):
    return scan.images[channel].resampled(scan.t2w.grid, fill=np.nan).array


def stamps(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in folder.glob("*/t2w.nii.gz")}


def test_a_seed_fixes_the_case():
    first, again, other = (simulate_case(seed, small=True)[0] for seed in (1, 1, 2))
    for channel in CHANNELS:
        np.testing.assert_array_equal(first.images[channel].array, again.images[channel].array)
    assert not np.array_equal(first.t2w.array, other.t2w.array)


def test_images_are_finite_on_differing_oblique_grids():
    scan, labels = simulate_case(0)
    assert all(image.array.dtype == np.float32 and np.isfinite(image.array).all() for image in scan.images.values())
    t2w, diffusion = scan.t2w.grid, scan.images["adc"].grid
    assert labels.gland.grid == t2w
    assert diffusion.spacing_mm[0] > 2 * t2w.spacing_mm[0]
    assert not np.allclose(t2w.axes, np.eye(3), atol=1e-3)
    assert not np.allclose(t2w.axes, diffusion.axes, atol=1e-3)


def test_anatomy_is_whole_and_lesions_are_mostly_peripheral():
    in_pz = []
    for seed in range(40):
        _, labels = simulate_case(seed, small=True)
        gland, zones, lesion = labels.gland.array, labels.zones.array, labels.lesion.array > 0
        assert 15 < labels.gland.volume_ml < 120
        assert gland.sum() == gland[1:-1, 1:-1, 1:-1].sum()
        assert set(np.unique(zones)) == {0, PZ, TZ}
        assert ndimage.center_of_mass(zones == PZ)[1] > ndimage.center_of_mass(zones == TZ)[1]
        assert 0.3 < labels.lesion.volume_ml < 8.1
        assert gland[lesion].all()
        in_pz.append(np.mean(zones[lesion] == PZ))
    assert np.mean(in_pz) > 0.55


@pytest.mark.parametrize("seed", range(3))
def test_cancer_is_dark_on_t2w_and_adc_and_bright_at_high_b(seed):
    scan, labels = simulate_case(seed)
    lesion = labels.lesion.array > 0
    benign = (labels.gland.array > 0) & ~lesion
    t2w, adc, hbv = (np.nanmedian(on_t2w(scan, c)[lesion]) / np.nanmedian(on_t2w(scan, c)[benign]) for c in CHANNELS)
    assert t2w < 0.8 and adc < 0.75 and hbv > 1.3


def test_the_fit_recovers_the_painted_adc():
    _, labels = simulate_case(0)
    plain = replace(EASY, mimics={}, spread=0, mottle=0)
    scan = paint("plain", labels, np.random.default_rng(0), plain)
    core = ndimage.binary_erosion((labels.zones.array == PZ) & (labels.lesion.array == 0), np.ones((3, 5, 5)))
    assert np.nanmedian(on_t2w(scan, "adc")[core]) == pytest.approx(PERIPHERAL.adc, rel=0.04)


@pytest.mark.parametrize(("difficulty", "separable"), [(EASY, True), (HARD, False)])
def test_only_hard_mimics_reach_the_adc_of_cancer(difficulty, separable):
    lowest = {True: [], False: []}
    for seed in range(40):
        scan, labels = simulate_case(seed, positive=seed < 20, small=True, difficulty=difficulty)
        where = labels.lesion.array if seed < 20 else ndimage.binary_erosion(labels.gland.array)
        lowest[seed < 20].append(np.nanmin(on_t2w(scan, "adc")[where > 0]))
    auroc = np.mean(np.less.outer(lowest[True], lowest[False]))
    assert auroc > 0.85 if separable else auroc < 0.75


def test_painting_given_anatomy_does_not_depend_on_its_axis_order():
    _, labels = simulate_case(3, small=True)
    axes = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
    turned = Labels(zones=labels.zones.turned_towards(axes), lesion=labels.lesion.turned_towards(axes))
    straight, other = (paint("a", anatomy, np.random.default_rng(0)) for anatomy in (labels, turned))
    assert other.t2w.grid.matches(turned.zones.grid)
    np.testing.assert_allclose(other.t2w.canonical().array, straight.t2w.array, atol=1)


def test_texture_has_unit_variance_and_is_smooth():
    field = texture(np.random.default_rng(0), Grid((100, 100, 40), (1.0, 1.0, 3.0)), 5)
    assert field.std() == pytest.approx(1, abs=0.05)
    assert np.corrcoef(field[..., 1:].ravel(), field[..., :-1].ravel())[0, 1] > 0.9


def test_cohort_reads_back_as_simulated_with_a_third_negative(tmp_path):
    train, test = map(find_cases, simulate_cohort(tmp_path, train=6, test=3, small=True))
    assert (len(train), len(test)) == (6, 3)
    assert all(case.simulated and case.psa > 0 for case in train + test)
    labels = [read_labels(case, None) for case in train + test]
    assert [bool(one.lesion.array.any()) for one in labels] == [case.cspca for case in train + test]
    assert sum(case.cspca for case in train) == 4
    assert len({one.gland.array.tobytes() for one in labels}) == 9


def test_rerunning_makes_only_what_is_missing_or_from_another_seed(tmp_path):
    manifest, _ = simulate_cohort(tmp_path, train=2, test=1, small=True)
    before, text = stamps(tmp_path), manifest.read_text()
    (tmp_path / "sim_train_001" / "adc.nii.gz").unlink()
    simulate_cohort(tmp_path, train=2, test=1, small=True)
    after = stamps(tmp_path)
    assert [name for name in before if before[name] != after[name]] == ["sim_train_001"]
    assert manifest.read_text() == text
    simulate_cohort(tmp_path, train=2, test=1, seed=1, small=True)
    assert not after.items() & stamps(tmp_path).items()


def test_a_negative_count_is_refused(tmp_path):
    with pytest.raises(PcaunetError, match="0 or more"):
        simulate_cohort(tmp_path, train=-1, test=1)

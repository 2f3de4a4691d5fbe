from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from plan_builders import planned
from scipy.spatial.transform import Rotation

from pcaunet.geometry import Grid, Volume
from pcaunet.preprocessing.cache import write_stage
from pcaunet.preprocessing.intensities import Scaling
from pcaunet.preprocessing.stacks import Stack
from pcaunet.training.feed import batches_from
from pcaunet.training.patches import Batch, Patches, TrainingCase
from pcaunet.training.warp import Reader, Warp

GRID = Grid((60, 60, 20), (1.0, 1.0, 3.0))
STILL = {
    "flip": False,
    "rotation_degrees": 0,
    "scale": 0,
    "slice_scale": 0,
    "stretch": 0,
    "elastic_mm": 0,
    "intensity": 0,
}


def stage(**augmentation):
    settings = {"spacing_mm": GRID.spacing_mm, "patch_size": (32, 32, 8), "keep_patch_inside": False}
    return planned(3, settings=settings | {"training.augmentation": {"guide_error_mm": 0, **augmentation}})


def training_case(folder, *, positive=True, labelled=("gland", "lesion")):
    """Its image and its context both show the gland."""
    masks = {name: np.zeros(GRID.shape_zyx, np.uint8) for name in ("gland", "lesion")}
    masks["gland"][6:14, 18:42, 20:40] = 1
    masks["lesion"][8:10, 22:26, 22:26] = positive
    masks["pz"] = masks["gland"] * (np.arange(60) >= 34)[:, None].astype(np.uint8)
    masks["tz"] = masks["gland"] - masks["pz"]
    shown = masks["gland"].astype(np.float32)
    return TrainingCase(
        stage=write_stage(folder, {"t2w": shown}, {name: Volume(masks[name], GRID) for name in labelled}, GRID),
        crop=[(0, length) for length in GRID.shape_zyx],
        context=Stack.write(folder / "context.npy", {"prior": shown}, GRID, np.float16),
    )


@pytest.mark.parametrize("positives", [10, 1])
def test_patch_centres_are_balanced_even_when_nine_cases_in_ten_are_negative(tmp_path, positives):
    cases = [training_case(tmp_path / str(number), positive=number < positives) for number in range(10)]
    patches = Patches(cases, stage(**STILL), ["gland", "lesion"], [0])
    centres = torch.cat([patches[step].targets[:, :, 4, 16, 16] for step in range(50)]) > 0.5
    counts = Counter("lesion" if lesion else "gland" if gland else "background" for gland, lesion in centres)
    third = len(centres) / 3
    assert counts == pytest.approx(
        dict.fromkeys(("background", "gland", "lesion"), third), abs=2 * np.sqrt(third * 2 / 3)
    )


def test_image_label_and_prior_move_together(tmp_path):
    batch = Patches([training_case(tmp_path)], stage(intensity=0), ["gland"], [0])[1]
    assert 0 < batch.targets.mean() < 1
    torch.testing.assert_close(batch.inputs, batch.targets.expand(-1, 2, -1, -1, -1), atol=1e-5, rtol=0)


def test_the_prior_escapes_intensity_changes_and_the_cache_stays_as_it_was(tmp_path):
    case = training_case(tmp_path)
    before = case.stage.images.array.copy()
    batch = Patches([case], stage(), ["gland"], [0])[1]
    torch.testing.assert_close(batch.inputs[:, 1], batch.targets[:, 0], atol=1e-5, rtol=0)
    assert (batch.inputs[:, 0] - batch.targets[:, 0]).abs().mean() > 0.02
    assert np.array_equal(case.stage.images.array, before)


def test_the_guide_is_a_little_wrong_in_training(tmp_path):
    patches = Patches([training_case(tmp_path)], stage(guide_error_mm=1.5), ["gland"], [0])
    guide, gland = (
        torch.cat(parts)
        for parts in zip(*((patches[step].inputs[:, 1], patches[step].targets[:, 0]) for step in range(8)), strict=True)
    )
    assert 0.6 < 2 * ((guide > 0.5) & (gland > 0.5)).sum() / (guide.sum() + gland.sum()) < 0.96


def test_a_missing_label_is_unknown_and_so_is_all_outside_the_scan(tmp_path):
    patches = Patches([training_case(tmp_path, labelled=["gland"])], stage(), ["gland", "lesion"], [0])
    known = torch.cat([patches[step].known for step in range(5)])
    assert 0.5 < known[:, 0].mean() < 1
    assert not known[:, 1].any()


def test_a_batch_depends_on_seed_and_step_alone_however_many_ranks_share_it(tmp_path):
    arguments = [training_case(tmp_path)], planned(3, settings={"training.batch_size": 4}), ["gland"]
    whole = Patches(*arguments, [0])[7].inputs
    assert torch.equal(torch.cat([Patches(*arguments, [0], rank, 2)[7].inputs for rank in (0, 1)]), whole)
    assert not torch.equal(Patches(*arguments, [1])[7].inputs, whole)


def test_seven_patches_in_ten_are_rotated_in_the_axial_plane():
    plan, random = planned(3, "gunashekar2022"), np.random.default_rng(0)
    warps = [Warp.draw(plan, random) for _ in range(600)]
    assert np.mean([np.ptp(warp.y_mm[0, 0]) > 1e-6 for warp in warps]) == pytest.approx(0.7, abs=0.05)
    assert all(np.allclose(np.diff(warp.z_mm), 3) for warp in warps)


def test_a_tilted_patch_is_read_where_a_rotation_about_the_left_right_axis_puts_it():
    grid, degrees = Grid((60, 60, 30), (1.0, 1.2, 3.0)), 25
    indices = np.indices(grid.shape_zyx).reshape(3, -1).T
    positions_mm = (grid.position_mm(indices) - grid.centre_mm).T.reshape(3, *grid.shape_zyx).astype(np.float32)
    straight = Warp.draw(stage(**STILL), np.random.default_rng(0))
    wanted_mm = np.stack(np.broadcast_arrays(straight.x_mm, straight.y_mm, straight.z_mm[:, None, None]))
    read_mm = Reader(straight.tilted(degrees), grid, grid.centre_mm, torch.device("cpu"))(positions_mm)
    rotation = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    np.testing.assert_allclose(read_mm, np.tensordot(rotation, wanted_mm, 1), atol=1e-3)


def test_what_truncation_cuts_off_is_blank_and_unknown(tmp_path):
    case, settings = training_case(tmp_path), STILL | {"intensity": 1}
    whole, cut = (
        Batch(*map(torch.cat, zip(*(patches[step] for step in range(6)), strict=True)))
        for patches in (Patches([case], stage(**settings, truncation=share), ["gland"], [0]) for share in (0, 1))
    )
    assert 0.5 < cut.known.sum() / whole.known.sum() < 0.9
    assert not cut.inputs[:, :1][cut.known == 0].any()


def test_the_few_cases_with_zones_get_a_third_of_the_glands_patches_and_their_share_of_the_rest(tmp_path):
    cases = [training_case(tmp_path / "plain")] * 9 + [
        training_case(tmp_path / "zoned", labelled=("gland", "pz", "tz"))
    ]
    patches, random = Patches(cases, stage(), ["gland", "pz", "tz"], [0]), np.random.default_rng(0)
    drawn = [patches.draw_centre(1, random)[0] is cases[-1] for _ in range(2000)]
    assert np.mean(drawn) == pytest.approx(1 / 3 + 2 / 3 * 0.1, abs=0.04)


def test_no_step_of_making_a_batch_leaves_the_device(tmp_path):
    """The meta device has no values, so reading one back fails there, and so does mixing in the host's tensors."""
    case = replace(training_case(tmp_path, labelled=("gland", "pz", "tz")), scaling=Scaling((0.5,), (2.0,)))
    plan = stage(tilt_degrees=20, truncation=0.5, tissue_contrast=1, intensity=2, guide_error_mm=2)
    patches = Patches([case], plan, ["gland", "pz", "tz", "lesion"], [0], device=torch.device("meta"))
    assert all(tensor.is_meta for step in range(10) for tensor in patches[step])


@pytest.mark.parametrize("threads", [1, 2])
def test_batches_come_in_order_and_leave_the_thread_count_as_it_was(tmp_path, threads):
    patches, before = Patches([training_case(tmp_path)], stage(), ["gland"], [0]), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with batches_from(patches, first_step=5) as batches:
            fed = [batch.inputs for batch in islice(batches, 3)]
            assert torch.get_num_threads() == threads
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(fed, [patches[step].inputs for step in (5, 6, 7)])

import math

import pytest
import torch
from torch.nn import functional

from pcaunet.errors import PcaunetError
from pcaunet.networks.outputs import Outputs
from pcaunet.plan import LossPlan, OptimiserPlan
from pcaunet.training.losses import focal_loss, loss_and_dice, soft_dice
from pcaunet.training.optimiser import learning_rate, orthogonalise
from pcaunet.training.schedule import parse_duration

NO_DICE = LossPlan(kind="cross_entropy", dice_weight=0, lesion_dice_weight=0, lesion_weight=1)
SOFTMAX = Outputs(("gland", "lesion"), softmax=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_focal_loss_matches_its_closed_form():
    got = focal_loss(torch.logit(torch.tensor([0.8, 0.8])), torch.tensor([1.0, 0.0]), alpha=0.75, gamma=2)
    assert got.tolist() == pytest.approx([-0.75 * 0.2**2 * math.log(0.8), -0.25 * 0.8**2 * math.log(0.2)], rel=1e-5)


def test_soft_dice_matches_its_closed_form():
    target = torch.zeros(1, 1, 10, 10, 10)
    target[:, :, :4] = 1
    assert soft_dice(torch.full_like(target, 0.5), target, torch.ones_like(target)).item() == pytest.approx(401 / 901)


def test_the_softmax_loss_is_three_class_cross_entropy():
    logits, classes = torch.randn(2, 3, 2, 4, 4), torch.randint(3, (2, 2, 4, 4))
    targets = torch.stack([classes > 0, classes == 2], 1).float()
    loss, _ = loss_and_dice(NO_DICE, SOFTMAX, logits, targets, torch.ones_like(targets))
    assert loss.item() == pytest.approx(functional.cross_entropy(logits, classes).item(), rel=1e-5)


def test_without_a_lesion_label_the_softmax_accepts_gland_or_lesion():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().reshape(1, 3, 1, 1, 1)
    targets = known = torch.tensor([1.0, 0.0]).reshape(1, 2, 1, 1, 1)
    assert loss_and_dice(NO_DICE, SOFTMAX, logits, targets, known)[0].item() == pytest.approx(-math.log(0.8), rel=1e-4)


@pytest.mark.parametrize("kind", ["cross_entropy", "focal"])
def test_an_unknown_label_gives_no_gradient(kind):
    logits = torch.randn(2, 2, 2, 4, 4, requires_grad=True)
    known = torch.ones_like(logits)
    known[0, 1] = 0
    targets = (torch.rand_like(logits) > 0.5) * known
    loss_and_dice(LossPlan(kind=kind), Outputs(("gland", "lesion")), logits, targets, known)[0].backward()
    assert torch.equal(logits.grad != 0, known == 1)


def test_the_cyclic_rate_is_a_triangle_wave_that_decays_exponentially():
    plan = OptimiserPlan(schedule="cyclic", learning_rate=2.5e-4, lowest_rate=1e-6, cycles=4, final_amplitude=0.1)
    steps, half_cycle = 800, 100
    for step in range(steps):
        cycle = math.floor(1 + step / (2 * half_cycle))
        height = max(0, 1 - abs(step / half_cycle - 2 * cycle + 1)) * (0.1 ** (1 / steps)) ** step
        assert learning_rate(plan, step / steps) == pytest.approx(1e-6 + (2.5e-4 - 1e-6) * height)


def test_the_linear_rate_warms_up_holds_and_falls_to_zero():
    rates = [learning_rate(OptimiserPlan(learning_rate=1.0), progress) for progress in (0, 0.1, 0.3, 0.65, 1)]
    assert rates == pytest.approx([0.05, 1, 1, 0.5, 0])


@pytest.mark.parametrize("shape", [(16, 200), (40, 9)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape) * torch.linspace(0.1, 3, shape[0])[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=0.01, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.3


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("2.5 Min", 150), (7, 7)])
def test_durations_are_read_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "soon", "0m", "-5m", "10 months"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(PcaunetError, match="with a unit"):
        parse_duration(text)

"""Optimisers and learning-rate schedules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pcaunet.plan import OptimiserPlan

_WARM_UP, _HOLD = 0.02, 0.3
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MUON_MOMENTUM = 0.9


def learning_rate(plan: OptimiserPlan, progress: float) -> float:
    """`progress` runs from 0 to 1, in steps or in seconds, so every schedule fits any budget."""
    if plan.schedule == "linear":
        return plan.learning_rate * min((progress + 1e-3) / _WARM_UP, 1, (1 - progress) / (1 - _HOLD))
    if plan.schedule == "cyclic":
        # Smith's "exp_range": a triangle wave whose height decays exponentially.
        triangle = 1 - abs(2 * (progress * plan.cycles % 1) - 1)
        return plan.lowest_rate + (plan.learning_rate - plan.lowest_rate) * triangle * plan.final_amplitude**progress
    return plan.learning_rate


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    # Kernels are far wider than tall, so iterate on the small Gram matrix and touch the wide one once.
    gram = matrix @ matrix.T
    identity = torch.eye(len(gram), device=gram.device)
    total = identity
    for _ in range(5):
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor
    return total @ matrix


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al. 2024). torch's own takes no 3D kernels, and is slow on a CPU."""

    def __init__(self, kernels: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in group["params"]:
                # Channels last, as the kernel is stored, so that no reshape copies.
                gradient = kernel.grad.movedim(1, -1)
                flat = gradient.reshape(len(kernel), -1)
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(flat)
                momentum = self.state[kernel]["momentum"].lerp_(flat, 1 - _MUON_MOMENTUM)
                update = orthogonalise(flat.lerp(momentum, _MUON_MOMENTUM)).reshape(gradient.shape).movedim(-1, 1)
                kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def make_optimisers(plan: OptimiserPlan, network: nn.Module) -> list[torch.optim.Optimizer]:
    if plan.name != "muon":
        kind = torch.optim.AdamW if plan.name == "adamw" else torch.optim.Adam
        return [kind(network.parameters(), weight_decay=plan.weight_decay, foreach=True)]
    kernels: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in network.named_parameters():
        (kernels if parameter.ndim == 5 and not name.startswith("head") else others).append(parameter)
    return [Muon(kernels, plan.weight_decay), torch.optim.Adam(others, betas=(0.9, 0.99), foreach=True)]

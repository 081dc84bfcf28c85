"""Muon: momentum, orthogonalised (Jordan et al. 2024)."""

from collections.abc import Iterable
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from convnetlab.utils.device import run_on_streams

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalise(matrix: Tensor, steps: int = 3) -> Tensor:
    """Push the singular values towards 1 and keep the singular vectors."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, steps).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = matrix @ matrix.T
        higher = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher, matrix, beta=linear)
    return matrix


class MuonOptimizer(torch.optim.Optimizer):
    """Nesterov SGD whose steps are orthogonalised in the groups marked `orthogonal`.

    PyTorch's own Muon takes neither filters nor biases.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"orthogonal": False, "fixed_norm": False, "weight_decay": 0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        due = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if due:
            run_on_streams((partial(self._update, p, p.grad, g) for p, g in due), due[0][0].device)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[parameter], group["momentum"]
        if not state:
            state["velocity"] = torch.zeros_like(parameter)
        velocity = torch.add(gradient, state["velocity"], alpha=momentum, out=state["velocity"])
        direction = gradient.add(velocity, alpha=momentum)
        if group["orthogonal"]:
            rows = direction.movedim(1, -1).to(self.dtype)  # channels-last filters need no copy
            direction = orthogonalise(rows.flatten(1)).reshape(rows.shape).movedim(-1, 1)
        if group["fixed_norm"]:
            parameter.mul_(sqrt(len(parameter)) / parameter.norm().clamp_min(1e-12))
        elif group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction * group["lr"])

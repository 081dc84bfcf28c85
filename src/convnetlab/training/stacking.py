"""Stacking: weights for the logits of several models, fitted on their held-out predictions."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convnetlab.tasks.base import Task

_FOLDS = 5
_PRIOR = 1.5  # keeps the weights alike until there are enough images to tell the models apart


class Stack(NamedTuple):
    """The result of `fit_stack`."""

    weights: Tensor
    held_out: Tensor
    """Each image's joint logits, under weights that were fitted without its group."""


def fit_stack(task: Task, logits: Tensor, labels: Tensor, groups: Tensor) -> Stack:
    """Weigh calibrated held-out logits, (models, images, classes). No weight is negative."""
    targets, folds = task.targets(labels), groups.unique(return_inverse=True)[1] % _FOLDS
    held_out = torch.empty_like(logits[0])
    for fold in folds.unique():
        is_held = folds == fold
        weights = _fit_weights(task, logits[:, ~is_held], targets[~is_held])
        held_out[is_held] = weighted_sum(weights, logits[:, is_held])
    return Stack(_fit_weights(task, logits, targets), held_out)


def weighted_sum(weights: Tensor, logits: Tensor) -> Tensor:
    """Add up the logits along their first axis."""
    return torch.tensordot(weights, logits, 1)


def _fit_weights(task: Task, logits: Tensor, targets: Tensor) -> Tensor:
    from scipy.optimize import minimize

    count, logits = len(logits), logits.double()

    @torch.enable_grad()
    def objective(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = torch.tensor(values, requires_grad=True)
        loss = task.sample_losses(weighted_sum(weights, logits), targets).sum()
        loss = loss + _PRIOR * count * weights.square().sum()
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    equal = np.full(count, 1 / count)
    found = minimize(objective, equal, jac=True, bounds=[(0, None)] * count).x
    return torch.tensor(found if found.any() else equal).float()

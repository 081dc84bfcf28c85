"""Linear classifiers with an L2 penalty: softmax regression and support vector machines."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.utils.deadline import Deadline

Loss = Callable[[Tensor, Tensor], Tensor]
"""From scores and one-hot labels, both (..., classes), to a loss (...)."""

_CURVATURE = 0.02  # of the loss near its minimum, roughly; it affects only the solver's speed
_FEWEST_EVALUATIONS = 8


def squared_hinge(scores: Tensor, targets: Tensor) -> Tensor:
    """Compute the one-vs-rest squared hinge loss."""
    return F.relu(1 - scores * (2 * targets - 1)).square().sum(-1)


class Solution(NamedTuple):
    weights: Tensor
    """(subsets, axes, classes), along the problem's own axes."""
    biases: Tensor


class LinearSolver:
    """An L-BFGS solver for several subsets at once of one set of rows, on their principal axes."""

    def __init__(
        self, coordinates: Tensor, targets: Tensor, loss: Loss, deadline: Deadline
    ) -> None:
        self.coordinates, self.loss = coordinates, loss
        self.targets, self.deadline = targets, deadline
        self._variances = coordinates.square().mean(0)

    def scores(self, solution: Solution) -> Tensor:
        """Compute the scores (subsets, rows, classes), in one pass over the rows."""
        joined = self.coordinates @ solution.weights.transpose(0, 1).flatten(1)
        return (joined.view(len(joined), *solution.biases.shape) + solution.biases).transpose(0, 1)

    def solve(self, subsets: Tensor, penalty: float, start: Solution | None = None) -> Solution:
        """Minimise mean loss + (penalty / 2) · ‖weights‖² over each subset's rows."""
        classes, shares = self.targets.shape[1], subsets / subsets.sum(1, keepdim=True)
        start = start or Solution(
            torch.zeros(len(subsets), len(self._variances), classes),
            torch.zeros(len(subsets), classes),
        )
        # In these units the objective is about equally curved every way, so few steps are needed.
        units = (_CURVATURE * self._variances[:, None] + penalty).rsqrt(), _CURVATURE**-0.5
        unknowns = [(x / unit).requires_grad_() for x, unit in zip(start, units, strict=True)]
        lbfgs = torch.optim.LBFGS(
            unknowns,
            max_iter=200,
            history_size=6,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )

        evaluations = count()

        def current() -> Solution:
            return Solution(*(x * unit for x, unit in zip(unknowns, units, strict=True)))

        def objective() -> Tensor:
            if next(evaluations) > _FEWEST_EVALUATIONS and self.deadline.has_passed():
                raise TimeoutError
            lbfgs.zero_grad()
            solution = current()
            total = (self.loss(self.scores(solution), self.targets) * shares).sum()
            total = total + penalty / 2 * solution.weights.square().sum()
            total.backward()
            return total.detach()

        with suppress(TimeoutError):  # an unfinished solution still serves
            lbfgs.step(objective)
        with torch.no_grad():
            return current()


def principal_axes(rows: Tensor) -> Tensor:
    """Find an orthonormal basis (width, axes) of the rows' span, in which the best weights lie."""
    if len(rows) >= rows.shape[1]:
        return truncated_eigh(rows.T @ rows)[1]
    values, vectors = truncated_eigh(rows @ rows.T)
    return rows.T @ (vectors * values.rsqrt())


def truncated_eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues that are more than rounding error, and their vectors."""
    values, vectors = torch.linalg.eigh(gram)
    kept = values > 1e-6 * values[-1].clamp_min(1e-20)
    return values[kept], vectors[:, kept]


def gain_for(variances: Tensor, *, one_scale: bool) -> Tensor:
    """Compute the factors that standardise features, one for all or one for each.

    The last layer keeps its own proportions. Joined layers have no scale in common.
    """
    floor = 0.01 * variances.mean() + 1e-12  # keeps a nearly dead feature from being blown up
    return (
        (variances.mean() if one_scale else variances).clamp_min(floor).rsqrt().expand_as(variances)
    )

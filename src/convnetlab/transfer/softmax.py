"""Multinomial logistic regression."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Softmax:
    """One problem, solved for several subsets of the rows at once."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.labels, self.classes = labels, classes
        # The best weights lie in the span of the rows, which may be far smaller than their width.
        self._used = features.any(0)
        features = features[:, self._used]
        self._basis = torch.linalg.qr(features.T).Q if len(features) < features.shape[1] else None
        self.features = features if self._basis is None else features @ self._basis

    def expand(self, weights: Tensor) -> Tensor:
        """Weights that `solve` found, as weights of the features that were given."""
        full = weights.new_zeros(len(weights), len(self._used), self.classes)
        full[:, self._used] = weights if self._basis is None else self._basis @ weights
        return full

    def logits(self, weights: Tensor, biases: Tensor) -> Tensor:
        """(subsets, rows, classes), in one pass over the features."""
        joined = self.features @ weights.transpose(0, 1).flatten(1)
        return (joined.view(len(joined), *biases.shape) + biases).transpose(0, 1)

    def solve(
        self, subsets: Tensor, penalty: float, start: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Minimise mean cross-entropy + (penalty / 2) · ‖weights‖² over each subset's rows."""
        width = self.features.shape[1]
        weights, biases = start or (
            torch.zeros(len(subsets), width, self.classes),
            torch.zeros(len(subsets), self.classes),
        )
        weights, biases = weights.clone().requires_grad_(), biases.clone().requires_grad_()
        shares, labels = subsets / subsets.sum(1, keepdim=True), self.labels.expand_as(subsets)
        solver = torch.optim.LBFGS(
            [weights, biases],
            max_iter=100,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            solver.zero_grad()
            losses = F.cross_entropy(self.logits(weights, biases).mT, labels, reduction="none")
            total = (losses * shares).sum() + penalty / 2 * weights.square().sum()
            total.backward()
            return total.detach()

        solver.step(objective)
        return weights.detach(), biases.detach()

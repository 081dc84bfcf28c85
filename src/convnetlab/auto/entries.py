"""A candidate that has been learned, and how two of them compare."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.calibration import class_weights
from convnetlab.data.imageset import Splits
from convnetlab.learn import Learned
from convnetlab.recipe import Recipe
from convnetlab.stats import group_means


@dataclass(eq=False)
class Entry:
    name: str
    recipe: Recipe | None
    """None for an ensemble."""
    learned: Learned
    data: Splits
    """The data, or the part of it on which probes are compared."""
    balance: float
    seconds_an_image: float = 0
    """For a prediction. It is measured only under a budget."""

    @property
    def rows(self) -> Tensor:
        return self.learned.held_out.rows

    @cached_property
    def error(self) -> float:
        """The share of its held-out images that it gets wrong, with rare classes weighted up."""
        return self.error_on(self.rows)

    def error_on(self, rows: Tensor) -> float:
        labels, weights = self._truth(rows)
        wrong = self.learned.held_out.of(rows).argmax(1) != labels
        return (weights * wrong).mean().item() if len(rows) else 1.0

    def losses(self, rows: Tensor) -> Tensor:
        """Brier's score. It varies less than accuracy, and no one image can dominate it."""
        labels, weights = self._truth(rows)
        truth = F.one_hot(labels, len(self.data.classes))
        return weights * (self.learned.held_out.of(rows) - truth).square().sum(1)

    def shared_rows(self, other: "Entry") -> Tensor:
        return self.rows[torch.isin(self.rows, other.rows)]

    def lead_over(self, other: "Entry") -> float:
        """By how many standard errors its loss is lower, on the images that both held out."""
        rows = self.shared_rows(other)
        groups = self.data.pool.group_ids[rows]
        if len(groups.unique()) < 2:
            return 0.0
        gains = group_means((other.losses(rows) - self.losses(rows)).numpy(), groups.numpy())
        return float(gains.mean() / (gains.std(ddof=1) / len(gains) ** 0.5 + 1e-9))

    def _truth(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        labels = self.data.pool.labels[rows]
        weights = class_weights(self.data.pool.class_counts(), self.balance)[labels]
        return labels, weights / weights.mean()

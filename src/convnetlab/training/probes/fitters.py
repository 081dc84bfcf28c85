"""The fitters of each kind of head: linear, RBF SVM and kNN."""

from collections.abc import Sequence
from copy import copy
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.models.backbones.base import Backbone
from convnetlab.models.backbones.heads import gaussian_kernel, vote
from convnetlab.tasks.base import Task
from convnetlab.training.probes.linear import (
    LinearSolver,
    Solution,
    principal_axes,
    squared_hinge,
    truncated_eigh,
)
from convnetlab.utils.deadline import Deadline

_MOST_EXAMPLES = 2500  # beyond this, an even sample spans the space in which the weights lie


class Fitter(Protocol):
    """A fitter of a head or a part of one, to several subsets of one set of features at once."""

    options: Sequence[float]
    """The values of its one setting to try, in order, for as long as they improve."""

    def fit(self, subsets: Tensor, option: float) -> Tensor:
        """Fit a head to each subset, and return every row's scores (subsets, rows, classes)."""

    def state(self, option: float) -> dict[str, Tensor]:
        """Return the head's state dict for the last subset that was fitted."""


class HeadFitter(Fitter, Protocol):
    """A fitter of a whole head."""

    def describe(self, option: float) -> str: ...

    def without_warm_start(self) -> "HeadFitter":
        """Return a copy whose fits do not start from this one's solutions."""


def fitter_for(
    backbone: Backbone, features: Tensor, labels: Tensor, task: Task, deadline: Deadline
) -> HeadFitter:
    """Make the fitter for the kind of head that the backbone's settings name."""
    if backbone.head == "knn":
        return _Knn(backbone, features, task.strata(labels), len(task.classes))
    return (_Rbf if backbone.head == "rbf" else _Linear)(backbone, features, labels, task, deadline)


class _Linear:
    def __init__(
        self, backbone: Backbone, features: Tensor, labels: Tensor, task: Task, deadline: Deadline
    ) -> None:
        is_softmax = backbone.head == "softmax"
        self.examples = features[:: -(-len(features) // _MOST_EXAMPLES)]
        self.axes, penalties = self._axes(), self._default_penalties(is_softmax)
        self.options: Sequence[float] = (
            [backbone.head_penalty] if backbone.head_penalty else penalties
        )
        parts = (self._feature_map(part) @ self.axes for part in chunks(features))
        loss = task.sample_losses if is_softmax else squared_hinge
        self.solver = LinearSolver(
            collect(parts, len(features)), task.targets(labels), loss, deadline
        )
        self._last: Solution | None = None

    def fit(self, subsets: Tensor, option: float) -> Tensor:
        start = None
        if self._last and len(subsets) == len(self._last.biases):
            start = self._last  # each fold's own, which has not seen its held-out rows
        elif self._last:
            start = Solution(*(values.mean(0, keepdim=True) for values in self._last))
        self._last = self.solver.solve(subsets, option, start)
        return self.solver.scores(self._last)

    def state(self, option: float) -> dict[str, Tensor]:
        assert self._last
        weights, biases = self._last
        return {"weight": (self.axes @ weights[-1]).T, "bias": biases[-1]}

    def describe(self, option: float) -> str:
        return f"an L2 penalty of {option:g}"

    def without_warm_start(self) -> HeadFitter:
        clone = copy(self)
        clone._last = None
        return clone

    def _default_penalties(self, is_softmax: bool) -> Sequence[float]:
        return (1, 0.1, 0.01, 1e-3, 1e-4) if is_softmax else (100, 10, 1, 0.1, 0.01, 1e-3)

    def _axes(self) -> Tensor:
        return principal_axes(self.examples)

    def _feature_map(self, features: Tensor) -> Tensor:
        return features


class _Rbf(_Linear):
    """A linear SVM on coordinates whose inner products are the kernel's."""

    def state(self, option: float) -> dict[str, Tensor]:
        linear = super().state(option)
        return linear | {"weight": linear["weight"].T, "examples": self.examples}

    def _default_penalties(self, is_softmax: bool) -> Sequence[float]:
        return 0.01, 1e-3, 1e-4, 1e-5, 1e-6

    def _axes(self) -> Tensor:
        values, vectors = truncated_eigh(self._feature_map(self.examples))
        return vectors * values.rsqrt()

    def _feature_map(self, features: Tensor) -> Tensor:
        return gaussian_kernel(features, self.examples)


class _Knn:
    def __init__(self, backbone: Backbone, features: Tensor, labels: Tensor, classes: int) -> None:
        self.features, self.labels, self.classes = F.normalize(features), labels, classes
        self.options: Sequence[float] = (
            [backbone.neighbours] if backbone.neighbours else (40, 20, 10, 5, 1)
        )
        self._last = torch.ones_like(labels, dtype=torch.bool)

    def fit(self, subsets: Tensor, option: float) -> Tensor:
        self._last = subsets[-1]
        return torch.cat(
            [self._votes(rows, subsets, option) for rows in self.features.split(256)], 1
        )

    def state(self, option: float) -> dict[str, Tensor]:
        voters = torch.ones(int(min(option, self._last.sum().item())))
        examples, labels = self.features[self._last], self.labels[self._last]
        return {"examples": examples, "labels": labels, "voters": voters}

    def describe(self, option: float) -> str:
        return f"k = {option:g}"

    def without_warm_start(self) -> HeadFitter:
        return copy(self)

    def _votes(self, rows: Tensor, subsets: Tensor, most: float) -> Tensor:
        cosines, votes = rows @ self.features.T, []
        for subset in subsets:
            nearest, places = cosines[:, subset].topk(int(min(most, subset.sum().item())))
            votes.append(vote(nearest, self.labels[subset][places], self.classes))
        return torch.stack(votes)

"""The parts of the `patches` head. Each is a linear classifier on one summary of the image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import gather
from convnetlab.models.backbones.patches import QUERIES, attend
from convnetlab.tasks.base import Task
from convnetlab.training.context import RunContext
from convnetlab.training.probes.linear import gain_for
from convnetlab.utils.seeding import stream

_RIDGE_SCALE = 8  # brings its scores into the range of temperatures that calibration tries
_COSINE_SCALE = 100  # as image-text models are trained

_BATCH_SIZE, _STEPS, _EPOCHS, _FEWEST_STEPS = 32, 120, 6, 20
_LEARNING_RATE, _WEIGHT_DECAY, _OUTPUT_SCALE = 0.02, 0.5, 0.6 / QUERIES
_PATCHES_KEPT, _SMOOTHING = 0.7, 0.05


class RidgeExpert:
    """Ridge regression on the targets. It has a closed form, and needs no width × width matrix."""

    options: Sequence[float] = (1, 0.2, 0.04, 0.008)

    def __init__(self, features: Tensor, targets: Tensor, *, one_scale: bool = True) -> None:
        self.mean, variances = features.mean(0), features.var(0, correction=0)
        self.gain = gain_for(variances, one_scale=one_scale) / features.shape[1] ** 0.5
        self.features = (features - self.mean) * self.gain
        self.kernel = self.features @ self.features.T + 1  # the 1 gives a bias
        self.targets = _RIDGE_SCALE * (targets - targets.mean())
        self._last = torch.zeros_like(targets)

    def fit(self, subsets: Tensor, option: float) -> Tensor:
        scores = []
        for subset in subsets:
            system = self.kernel[subset][:, subset]
            system.diagonal().add_(option)
            self._last = torch.zeros_like(self.targets)
            self._last[subset] = torch.cholesky_solve(
                self.targets[subset], torch.linalg.cholesky(system)
            )
            scores.append(self.kernel @ self._last)
        return torch.stack(scores)

    def state(self, option: float) -> dict[str, Tensor]:
        weight = self._last.T @ self.features * self.gain
        return {"weight": weight, "bias": self._last.sum(0) - weight @ self.mean}


class NamesExpert:
    """The likeness of an image to each class's name. It learns from no label."""

    options: Sequence[float] = (0,)

    def __init__(self, features: Tensor, names: Tensor) -> None:
        # One length for all images keeps it linear, and centring evens out the names' appeal.
        self.weight = _COSINE_SCALE * names / features.norm(dim=1).mean()
        self.bias = -self.weight @ features.mean(0)
        self.scores = F.linear(features, self.weight, self.bias)

    def fit(self, subsets: Tensor, option: float) -> Tensor:
        return self.scores.expand(len(subsets), -1, -1)

    def state(self, option: float) -> dict[str, Tensor]:
        return {"weight": self.weight, "bias": self.bias}


class AttentionExpert:
    """Queries that pick out patches, trained with a linear layer on what they pick.

    The models of all subsets train side by side on the same batches, each from its own rows.
    """

    options: Sequence[float] = (0,)

    def __init__(
        self, maps: Sequence[Tensor], targets: Tensor, task: Task, context: RunContext
    ) -> None:
        self.maps, self.task, self.context = maps, task, context
        self.targets = targets.lerp(torch.tensor(task.chance), _SMOOTHING)
        self._last: dict[str, Tensor] = {}

    @torch.enable_grad()
    def fit(self, subsets: Tensor, option: float) -> Tensor:
        count, classes = len(subsets), self.targets.shape[1]
        width, generator = sum(m.shape[1] for m in self.maps), stream(self.context.seed, "queries")
        queries = 0.3 * width**-0.5 * torch.randn(QUERIES, width, generator=generator)
        queries = queries.repeat(count, 1).requires_grad_()
        weights = torch.zeros(count, QUERIES * width, classes, requires_grad=True)
        biases = torch.zeros(count, 1, classes, requires_grad=True)

        def scores(maps: Tensor) -> Tensor:
            picked = attend(maps, queries).view(len(maps), count, -1).transpose(0, 1)
            return _OUTPUT_SCALE * picked @ weights + biases

        rows, patches = subsets.any(0).nonzero()[:, 0], self.maps[0].shape[2:].numel()
        steps = max(_STEPS * len(rows) // len(self.targets), _EPOCHS * len(rows) // _BATCH_SIZE)
        steps, kept = max(steps, _FEWEST_STEPS), max(1, round(_PATCHES_KEPT * patches))
        optimiser = torch.optim.AdamW(
            [queries, weights, biases], _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
        )
        rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, steps, pct_start=0.1)
        for _ in range(steps):
            batch = rows[torch.randperm(len(rows), generator=generator)[:_BATCH_SIZE]]
            shown = torch.randperm(patches, generator=generator)[:kept]  # a kind of dropout
            maps = [gather(values, batch).flatten(2).mT[:, shown] for values in self.maps]
            losses = self.task.sample_losses(scores(torch.cat(maps, 2).mT), self.targets[batch])
            (losses * subsets[:, batch]).mean(1).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            rates.step()
            if self.context.deadline.has_passed():
                break

        with torch.no_grad():
            self._last = {
                "queries": queries[-QUERIES:].clone(),
                "weight": _OUTPUT_SCALE * weights[-1].T,
                "bias": biases[-1, 0].clone(),
            }
            parts = zip(*(values.split(_BATCH_SIZE) for values in self.maps), strict=True)
            return torch.cat([scores(torch.cat(part, 1)) for part in parts], 1)

    def state(self, option: float) -> dict[str, Tensor]:
        return self._last

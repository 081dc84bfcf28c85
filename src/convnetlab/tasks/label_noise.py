"""An estimate of how many labels are wrong, from a model's held-out predictions.

A label is taken to be the true class or, at some rate, any other. That rate shows in the images
of which the model is surest, since its own mistakes are rare there.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from convnetlab.tasks.predictions import Predictions

_RATES = torch.logspace(-3.5, -0.35, 48)  # equally likely beforehand: from 0.03% to 45%
_SHARPNESSES = torch.logspace(-0.25, 1.75, 33, base=2)  # wrong labels make calibration too timid
_MOST_SCORES = 500_000


class LabelNoise(NamedTuple):
    """The rate of wrong labels, with a 90% interval."""

    rate: float = 0
    interval: tuple[float, float] = (0, 0)
    sharpness: float = 1
    """The factor on the logits that gives the probabilities of the true classes."""
    offsets: Tensor | float = 0
    """Added to the logits first, to undo any favour to rare classes."""

    @classmethod
    def fit(cls, held_out: Predictions) -> Self:
        """Take the posterior's median over a grid of rates and sharpnesses."""
        if not len(held_out):
            return cls()
        step = 1 + held_out.outputs.numel() // _MOST_SCORES
        sample = held_out.take(torch.arange(0, len(held_out), step))
        offsets = _offsets_to_own_mix(sample)
        fits = [
            sum(_explanations(sample, _RATES[:, None], sharpness, offsets), torch.zeros(()))
            .log()
            .sum(1)
            for sharpness in _SHARPNESSES.tolist()
        ]
        log_posterior = torch.stack(fits)
        posterior = (log_posterior - log_posterior.logsumexp((0, 1))).exp()
        places = torch.searchsorted(posterior.sum(0).cumsum(0), torch.tensor([0.05, 0.5, 0.95]))
        low, rate, high = _RATES[places].tolist()
        sharpness = float(_SHARPNESSES[posterior[:, places[1]].max(0).indices])
        return cls(rate, (low, high), sharpness, offsets)

    def chance_wrong(self, predictions: Predictions) -> Tensor:
        """Compute the probability that each image's label is wrong."""
        right, wrong = _explanations(predictions, self.rate, self.sharpness, self.offsets)
        return wrong / (right + wrong).clamp_min(1e-30)


def _offsets_to_own_mix(predictions: Predictions) -> Tensor:
    """Fit offsets under which each class is predicted as often as it occurs."""
    task, offsets = predictions.task, torch.zeros(len(predictions.task.classes))
    logits, counts = task.to_logits(predictions.outputs), task.targets(predictions.labels).sum(0)
    for _ in range(20):
        offsets += ((counts + 1) / (task.activate(logits + offsets).sum(0) + 1)).log()
    return offsets


def _explanations(
    predictions: Predictions, rate: Tensor | float, sharpness: float, offsets: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Compute the probabilities of seeing each label because it is right, and by mistake."""
    task = predictions.task
    outputs = task.activate(sharpness * (task.to_logits(predictions.outputs) + offsets))
    own = task.likelihood(outputs, predictions.labels)
    return (1 - rate) * own, rate * (1 - own) / max(1, len(task.classes) - 1)

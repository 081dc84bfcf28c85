"""Calibration of a model's confidence on held-out predictions, and measures of it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TEMPERATURES = torch.logspace(-6, 4, 201, base=2).tolist()
_STRENGTHS = torch.linspace(0, 3, 61).tolist()
_SPREAD_OF_STRENGTHS = 0.5
_BINS = 10


class Calibration(NamedTuple):
    """A temperature and class offsets. Calibrated logits are (logits + offsets) / temperature."""

    temperature: float
    offsets: Tensor


def fit_offsets(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Fit what to add to the logits so that each class counts by its weight.

    By Bayes' rule, that is the logarithm of the weight. An overfitted model neglects rare classes
    more than that explains, so a strength is fitted too.
    """
    temperature, own = fit_temperature(logits, labels), weights[labels]
    evidence = own.sum() / own.square().sum() if len(own) else 0

    def negative_log_posterior(strength: float) -> float:
        shifted = logits / temperature + strength * weights.log()
        misfit = evidence * F.cross_entropy(shifted, labels, weights, reduction="sum")
        return float(misfit + ((strength - 1) / _SPREAD_OF_STRENGTHS) ** 2 / 2)

    return temperature * _minimise(negative_log_posterior, _STRENGTHS) * weights.log()


def class_weights(counts: Tensor, balance: float) -> Tensor:
    """Weight the classes, from each image alike (`balance` 0) to each class alike (1).

    With a balance of one half, weighted accuracy is the mean of the plain and balanced ones.
    """
    return 1 - balance + balance * counts.float().mean() / counts.clamp_min(1)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit the divisor of the logits that best predicts held-out labels (Guo et al. 2017).

    A few images, all of them right, would drive it to zero. So it sharpens no further than it
    would with slight label smoothing.
    """
    if not len(labels):
        return 1.0

    def best(smoothing: float) -> float:
        return _minimise(
            lambda value: F.cross_entropy(logits / value, labels, label_smoothing=smoothing).item(),
            _TEMPERATURES,
        )

    return max(best(0), min(1.0, best(1 / (len(labels) + 2))))


def confidence_bins(confidence: Tensor) -> list[Tensor]:
    """Return a mask for each tenth of the confidence scale that has any images."""
    bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
    return [bins == number for number in bins.unique()]


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """Compute the mean gap between confidence and accuracy over the `confidence_bins` (ECE)."""
    gaps = confidence.double() - right.double()
    return sum(abs(gaps[rows].sum().item()) for rows in confidence_bins(confidence)) / len(right)


def by_threshold(confidence: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """List each confidence, highest first, the share of images reaching it, and their accuracy."""
    ordered, order = confidence.sort(descending=True, stable=True)
    thresholds, sizes = ordered.unique_consecutive(return_counts=True)
    counts = sizes.cumsum(0)
    return thresholds, counts / len(right), right[order].cumsum(0)[counts - 1] / counts


def _minimise(function: Callable[[float], float], values: Sequence[float]) -> float:
    """Find by bisection the value that minimises a function that falls and then rises."""

    def has_stopped_falling(place: int) -> bool:
        return function(values[place + 1]) >= function(values[place])

    return values[bisect_left(range(len(values) - 1), True, key=has_stopped_falling)]

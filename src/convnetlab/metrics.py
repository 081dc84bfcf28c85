"""Scoring predictions, and calibrating their confidence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.stats import wilson_interval

Metrics = dict[str, Any]


def score(predicted: Tensor, labels: Tensor, classes: tuple[str, ...]) -> Metrics:
    """Accuracy with its 95% interval, what to compare it with, and the results by class."""
    right = predicted == labels
    counts, hits, claims = (
        values.bincount(minlength=len(classes)).tolist()
        for values in (labels, labels[right], predicted)
    )
    by_class: list[Metrics] = [
        {
            "class": name,
            "count": count,
            "recall": hit / count if count else None,
            "interval": list(wilson_interval(hit, count)) if count else None,
            "precision": hit / claim if claim else None,
        }
        for name, count, hit, claim in zip(classes, counts, hits, claims, strict=True)
    ]
    recalls = [row["recall"] for row in by_class if row["count"]]
    return {
        "accuracy": sum(hits) / len(labels),
        "interval": list(wilson_interval(sum(hits), len(labels))),
        "count": len(labels),
        "balanced_accuracy": sum(recalls) / len(recalls),
        "majority_baseline": max(counts) / len(labels),
        "classes": list(classes),
        "by_class": by_class,
    }


def score_with_leaks(
    predicted: Tensor, labels: Tensor, classes: tuple[str, ...], leaked: Tensor
) -> Metrics:
    """`leaked` marks the images of which the model has seen a copy."""
    right = (predicted == labels)[~leaked]
    without = int(right.sum()) / len(right) if len(right) else None
    leaks = {"count": int(leaked.sum()), "accuracy_without": without}
    return score(predicted, labels, classes) | {"leaks": leaks}


def confusion_matrix(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Rows are true classes, columns predicted ones."""
    return (labels * classes + predicted).bincount(minlength=classes**2).view(classes, classes)


def curve_point(split: str, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A split's part of one row of a learning curve. An empty split has none."""
    if not len(labels):
        return {}
    return {
        f"{split}_loss": F.cross_entropy(logits, labels).item(),
        f"{split}_accuracy": (logits.argmax(1) == labels).double().mean().item(),
    }


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of the logits that best predicts held-out labels (Guo et al. 2017).

    A few images, all of them right, would drive it to zero. So it sharpens no further than it
    would if the labels held a trace of doubt.
    """
    if not len(labels):
        return 1.0

    def best(doubt: float) -> float:
        return min(
            torch.logspace(-4, 4, 161, base=2).tolist(),
            key=lambda value: F.cross_entropy(logits / value, labels, label_smoothing=doubt).item(),
        )

    return max(best(0), min(1.0, best(1 / (len(labels) + 2))))


def worst_mistakes(probabilities: Tensor, labels: Tensor) -> Tensor:
    """The rows that are predicted wrongly, the most confident first."""
    confidence, predicted = probabilities.max(1)
    order = confidence.argsort(descending=True, stable=True)
    return order[(predicted != labels)[order]]

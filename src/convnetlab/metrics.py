"""Scoring predictions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from convnetlab.calibration import calibration_error
from convnetlab.stats import accuracy_interval

Metrics = dict[str, Any]
History = list[dict[str, float]]
"""Loss and accuracy along a run, on plain training images and on held-out ones."""


def accuracy_of(right: Tensor, groups: Tensor) -> Metrics:
    """The share of images that are right, with a 95% interval that counts their groups."""
    return {
        "accuracy": int(right.sum()) / len(right),
        "interval": list(accuracy_interval(right.numpy(), groups.numpy())),
        "count": len(right),
        "groups": len(groups.unique()),
    }


def score(predicted: Tensor, labels: Tensor, classes: tuple[str, ...], groups: Tensor) -> Metrics:
    """Accuracy with its 95% interval, what to compare it with, and the results by class."""
    right = predicted == labels
    counts, hits, claims = (
        values.bincount(minlength=len(classes)).tolist()
        for values in (labels, labels[right], predicted)
    )
    members = labels.argsort(stable=True).split(counts)
    by_class: list[Metrics] = [
        {
            "class": name,
            "count": count,
            "recall": hit / count if count else None,
            "interval": accuracy_of(right[rows], groups[rows])["interval"] if count else None,
            "precision": hit / claim if claim else None,
        }
        for name, count, hit, claim, rows in zip(
            classes, counts, hits, claims, members, strict=True
        )
    ]
    recalls = [row["recall"] for row in by_class if row["count"]]
    return accuracy_of(right, groups) | {
        "balanced_accuracy": sum(recalls) / len(recalls),
        "majority_baseline": max(counts) / len(labels),
        "classes": list(classes),
        "by_class": by_class,
    }


def score_with_leaks(
    probabilities: Tensor, labels: Tensor, classes: tuple[str, ...], groups: Tensor, leaked: Tensor
) -> Metrics:
    """`leaked` marks the images of which the model has seen a copy, or another of the group."""
    confidence, predicted = probabilities.max(1)
    right = predicted == labels
    clean, is_new = None, ~leaked
    if is_new.any():
        clean = score(predicted[is_new], labels[is_new], classes, groups[is_new])
        del clean["classes"], clean["by_class"]
    return score(predicted, labels, classes, groups) | {
        "calibration_error": round(calibration_error(confidence, right), 3),
        "leaks": {"count": int(leaked.sum()), "accuracy_without": clean and clean["accuracy"]},
        "without_leaks": clean,
    }


def confusions(predicted: Tensor, labels: Tensor) -> dict[tuple[int, int], int]:
    """The cells of the confusion matrix that are not empty, by truth and answer, fullest first."""
    return dict(Counter(zip(labels.tolist(), predicted.tolist(), strict=True)).most_common())


def curve_point(split: str, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A split's part of one row of a learning curve. An empty split has none."""
    if not len(labels):
        return {}
    return {
        f"{split}_loss": F.cross_entropy(logits, labels).item(),
        f"{split}_accuracy": (logits.argmax(1) == labels).double().mean().item(),
    }


def mean_rows(tables: Sequence[Sequence[Mapping[str, float]]]) -> History:
    """The mean of tables of one shape, as far as the shortest of them goes."""
    return [
        {key: fmean(row[key] for row in rows) for key in rows[0]}
        for rows in zip(*tables, strict=False)
    ]


def worst_mistakes(probabilities: Tensor, labels: Tensor) -> Tensor:
    """The rows that are predicted wrongly, the most confident first."""
    confidence, predicted = probabilities.max(1)
    order = confidence.argsort(descending=True, stable=True)
    return order[(predicted != labels)[order]]

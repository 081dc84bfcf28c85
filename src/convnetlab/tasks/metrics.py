"""Accuracy, overall and by class.

Importing scikit-learn's metrics would slow every command (see docs/benchmarks.md), so only the
tests use them, as the reference.
"""

from collections import Counter

from torch import Tensor

from convnetlab.tasks.base import Metrics
from convnetlab.utils.stats import accuracy_interval


def accuracy_of(right: Tensor, groups: Tensor) -> Metrics:
    """Compute the accuracy, with a 95% interval that counts the images' groups."""
    return {
        "accuracy": int(right.sum()) / len(right),
        "interval": list(accuracy_interval(right.numpy(), groups.numpy())),
        "count": len(right),
        "groups": len(groups.unique()),
    }


def classification_metrics(
    predicted: Tensor, labels: Tensor, classes: tuple[str, ...], groups: Tensor
) -> Metrics:
    """Compute the accuracy with its 95% interval, its baseline, and the results by class."""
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
        "by_class": by_class,
    }


def confusions(predicted: Tensor, labels: Tensor) -> dict[tuple[int, int], int]:
    """Count the confusion matrix's non-empty cells, by (truth, answer), fullest first."""
    return dict(Counter(zip(labels.tolist(), predicted.tolist(), strict=True)).most_common())

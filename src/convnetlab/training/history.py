"""Learning curves."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from torch import Tensor

from convnetlab.tasks.base import Task

History = list[dict[str, float]]
"""Loss and accuracy along a run, on plain training images and on held-out ones."""


def curve_point(task: Task, split: str, logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Compute a split's part of one row of a learning curve. An empty split has none."""
    if not len(labels):
        return {}
    return {
        f"{split}_loss": task.loss(logits, task.targets(labels)).item(),
        f"{split}_accuracy": task.is_right(task.answer(logits), labels).double().mean().item(),
    }


def mean_rows(tables: Sequence[Sequence[Mapping[str, float]]]) -> History:
    """Average tables of one shape row by row, up to the length of the shortest."""
    return [
        {key: fmean(row[key] for row in rows) for key in rows[0]}
        for rows in zip(*tables, strict=False)
    ]

"""A model's outputs for some labelled images, which are known by their ids and not by position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from convnetlab.tasks.base import Metrics, Task
from convnetlab.tasks.calibration import calibration_error
from convnetlab.tasks.metrics import accuracy_of

_ODD_MULTIPLIER = 0x1E3779B97F4A7C15


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's outputs for some images, with their labels, ids and group ids."""

    task: Task
    outputs: Tensor
    """For classes, their probabilities."""
    labels: Tensor
    ids: Tensor
    groups: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Predictions") -> "Predictions":
        pairs = zip(self._columns(), other._columns(), strict=True)
        return Predictions(self.task, *map(torch.cat, pairs))

    def take(self, rows: Tensor) -> "Predictions":
        """Select the images at these positions, or where this mask is true."""
        return Predictions(self.task, *(column[rows] for column in self._columns()))

    @cached_property
    def answers(self) -> Tensor:
        return self.task.decide(self.outputs)

    @cached_property
    def confidence(self) -> Tensor:
        return self.task.confidence(self.outputs)

    @cached_property
    def is_right(self) -> Tensor:
        return self.task.is_right(self.answers, self.labels)

    def accuracy(self) -> Metrics:
        """Compute the share of right answers, with an interval that counts the groups."""
        return accuracy_of(self.is_right, self.groups)

    def metrics(self, leaks: Tensor) -> Metrics:
        """Compute the task's figures, for all the images and without those marked as `leaks`."""
        task, new, clean = self.task, self.take(~leaks), None
        if len(new):
            found = task.metrics(new.outputs, new.labels, new.groups)
            clean = {key: value for key, value in found.items() if key != "by_class"}
        return task.metrics(self.outputs, self.labels, self.groups) | {
            "task": task.name,
            "classes": list(task.classes),
            "calibration_error": round(calibration_error(self.confidence, self.is_right), 3),
            "leaks": {"count": int(leaks.sum()), "accuracy_without": clean and clean["accuracy"]},
            "without_leaks": clean,
        }

    def worst_mistakes(self) -> Tensor:
        """List the rows whose answer is wrong, the most confident first."""
        order = self.confidence.argsort(descending=True, stable=True)
        return order[~self.is_right[order]]

    def _columns(self) -> tuple[Tensor, ...]:
        return self.outputs, self.labels, self.ids, self.groups


def supports_thresholds(predictions: Predictions) -> bool:
    """Test whether there are enough predictions to estimate the accuracy above a confidence."""
    return len(predictions) >= 100 and len(predictions.groups.unique()) >= 30


def on_shared_images(parts: Sequence[Predictions]) -> list[Predictions]:
    """Cut each part down to the images that all have, with one label, in the first one's order."""
    shared = parts[0]
    for part in parts[1:]:
        rows = find_rows(shared.ids, part.ids)
        shared, theirs = shared.take(rows >= 0), part.labels[rows[rows >= 0]]
        shared = shared.take(shared.task.is_right(shared.labels, theirs))
    return [_in_order_of(shared, part) for part in parts]


def find_rows(ids: Tensor, among: Tensor) -> Tensor:
    """Find the row of each id among others, or −1. Copies of one file are paired off in order."""
    if not len(among):
        return torch.full_like(ids, -1)
    keys, (sorted_keys, order) = _unique_keys(ids), _unique_keys(among).sort()
    places = torch.searchsorted(sorted_keys, keys).clamp(max=len(among) - 1)
    return order[places].where(sorted_keys[places] == keys, -1)


def _in_order_of(shared: Predictions, part: Predictions) -> Predictions:
    """Take `part`'s outputs for the `shared` images. Copies share outputs, not always labels."""
    return replace(shared, outputs=part.outputs[find_rows(shared.ids, part.ids)])


def _unique_keys(ids: Tensor) -> Tensor:
    """Mix into each id how often it has come before."""
    ordered, order = ids.sort(stable=True)
    repeats = torch.arange(len(ids)) - torch.searchsorted(ordered, ordered)
    return ids.scatter_add(0, order, repeats * _ODD_MULTIPLIER)

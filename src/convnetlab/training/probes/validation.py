"""Cross-validation of a head on frozen features: its folds, penalty and learning curve."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.image_set import ImageSet
from convnetlab.data.splitting import assign_folds, ranks_in_class
from convnetlab.tasks.base import Task
from convnetlab.tasks.predictions import Predictions
from convnetlab.training.context import RunContext
from convnetlab.training.history import History, curve_point, mean_rows
from convnetlab.training.probes.fitters import Fitter
from convnetlab.utils.deadline import Deadline

IMPROVEMENT_RATIO = 0.99
"""Of the loss so far, that a weaker penalty or more features must get below."""

_FOLDS, _LEAST_VAL = 5, 100
_CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)


@dataclass(frozen=True)
class FittedHead:
    """What `fit_head` chose, with its cross-validation results."""

    view: str
    choice: str
    """What cross-validation chose, in words."""
    history: History
    """Results by the number of training images."""
    held_out: Predictions
    """The logits that each image got in the fold that held it out."""
    last_layer_loss: float = 1
    """The held-out loss of the last layer's features alone, as a multiple of the head's own."""


class Trial(NamedTuple):
    """The cross-validation result of one value of a head's hyperparameter."""

    loss: float
    option: float
    logits: Tensor
    """(folds, images, classes)."""


def fold_masks(
    images: ImageSet, folds: int, seed: int, first_val: int, *, is_large: bool
) -> Tensor:
    """Mark each fold's held-out images. A large set has one, by preference its validation set."""
    left_out = assign_folds(images, folds or _FOLDS, seed) == torch.arange(folds or _FOLDS)[:, None]
    if is_large and not folds:
        is_val = ~torch.isin(images.group_ids, images.group_ids[:first_val])[None]
        left_out = is_val if is_val.sum() >= _LEAST_VAL else left_out[:1]
    return left_out[left_out.any(1)]


def cross_validate(
    fitter: Fitter, task: Task, left_out: Tensor, labels: Tensor, deadline: Deadline
) -> Trial:
    """Try the fitter's options in order, for as long as the held-out loss falls."""
    truth, subsets = labels[left_out.nonzero()[:, 1]], ~left_out
    best = Trial(inf, fitter.options[0], torch.empty(*left_out.shape, len(task.classes)))
    for option in fitter.options if len(truth) else ():
        scores = fitter.fit(subsets, option)
        loss = calibrated_loss(task, scores[left_out], truth)
        if loss > best.loss * IMPROVEMENT_RATIO or deadline.has_passed():
            return min(best, Trial(loss, option, scores), key=lambda trial: trial.loss)
        best = Trial(loss, option, scores)
    return best


def calibrated_loss(task: Task, logits: Tensor, labels: Tensor) -> float:
    """Compute the loss at the best temperature, since calibration mends mere underconfidence."""
    temperature = task.calibrate(logits, labels).temperature
    return task.loss(logits / temperature, task.targets(labels)).item()


def learning_curve(
    fit: Callable[[Tensor], Tensor],
    logits: Tensor,
    images: ImageSet,
    left_out: Tensor,
    context: RunContext,
) -> History:
    """Fit each fold to growing shares of its training images, and average over the folds.

    `fit` scores all images for each subset, and `logits` is its result for the whole folds.
    """
    ranks, labels, task = ranks_in_class(images, context.seed, "curve"), images.labels, images.task
    history: History = []
    for share in (*_CURVE_SHARES, 1) if len(left_out) else ():
        subsets = ~left_out & (ranks < (share * images.class_counts()[images.strata]).clamp_min(2))
        if not subsets.any(1).all() or (share < 1 and context.deadline.has_passed()):
            continue
        scores = logits if share == 1 else fit(subsets)
        scores = (
            scores / task.calibrate(scores[left_out], labels[left_out.nonzero()[:, 1]]).temperature
        )
        folds = [
            [
                {"images": int(learned.sum())}
                | curve_point(task, "train", own[learned], labels[learned])
                | curve_point(task, "val", own[held], labels[held])
            ]
            for learned, held, own in zip(subsets, left_out, scores, strict=True)
        ]
        [row] = mean_rows(folds)
        if not history or round(row["images"]) > history[-1]["images"]:
            history.append(row | {"images": round(row["images"])})
    return history

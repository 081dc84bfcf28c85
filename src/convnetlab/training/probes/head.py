"""Fitting a new output layer on frozen features, with its settings chosen by cross-validation."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.image_set import ImageSet
from convnetlab.data.splitting import assign_folds, ranks_in_class
from convnetlab.models.backbones.base import LAST, Backbone, find_transfer_net
from convnetlab.models.classifier import Classifier
from convnetlab.tasks.base import Task
from convnetlab.tasks.predictions import Predictions
from convnetlab.training.context import RunContext
from convnetlab.training.history import History, curve_point, mean_rows
from convnetlab.training.probes.features import frozen_features
from convnetlab.training.probes.fitters import HeadFitter, fitter_for
from convnetlab.training.recipe import Recipe
from convnetlab.utils.deadline import Deadline
from convnetlab.utils.progress import track

_FOLDS = 5
_MOST_SCORES_TO_FOLD = 500_000  # images × classes; with more, one fold is evidence enough
_CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)
_IMPROVEMENT_RATIO = (
    0.99  # of the loss so far, that a weaker penalty or more features must get below
)
_ENOUGH_TO_CHOOSE_A_VIEW = 1500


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


class _Trial(NamedTuple):
    """The cross-validation result of one value of a head's hyperparameter."""

    loss: float
    option: float
    logits: Tensor
    """(folds, images, classes)."""


def fit_head(
    model: Classifier, recipe: Recipe, images: ImageSet, first_val: int, context: RunContext
) -> FittedHead:
    """Fit the head of a model with a backbone, in place. Past the deadline, keep the best so far.

    The images from row `first_val` on are validation images.
    """
    assert isinstance(recipe.net, Backbone)
    net, backbone, deadline = find_transfer_net(model), recipe.net, context.deadline
    left_out = _fold_masks(images, recipe.data.folds, context.seed, first_val)
    features = frozen_features(model, images, context)
    mean = features.mean(0)
    variances = torch.stack([(part - mean).square().sum(0) for part in chunks(features)]).sum(0)
    gains = {
        view: _gain(variances[-width:] / len(features), one_scale=view == LAST)
        for view, width in net.views.items()
        if view == LAST or backbone.head != "knn"
    }

    def attempt(view: str, rows: slice) -> tuple[HeadFitter, _Trial]:
        width, labels = len(gains[view]), images.labels[rows]
        parts = ((p[:, -width:] - mean[-width:]) * gains[view] for p in chunks(features[rows]))
        fitter = fitter_for(backbone, collect(parts, len(labels)), labels, model.task, deadline)
        advance(1)
        return fitter, _cross_validate(fitter, model.task, left_out[:, rows], labels, deadline)

    step = max(1, len(images) // _ENOUGH_TO_CHOOSE_A_VIEW)
    with track(context.progress, "Fitting the head", len(gains) + 1) as advance:
        view, (fitter, best) = LAST, attempt(LAST, slice(None, None, step))
        for other in list(gains)[1:]:
            if deadline.has_passed():
                break
            if (found := attempt(other, slice(None, None, step)))[
                1
            ].loss < _IMPROVEMENT_RATIO * best.loss:
                view, (fitter, best) = other, found
        if step > 1:
            fitter, best = attempt(view, slice(None))
        history = _learning_curve(fitter.without_warm_start(), best, images, left_out, context)
        fitter.fit(torch.ones(1, len(images), dtype=torch.bool), best.option)

    unused, state = len(mean) - len(gains[view]), fitter.state(best.option)
    if "examples" not in state:
        state["weight"] = F.pad(state["weight"], (unused, 0))
    net.mean.copy_(mean)
    net.gain.copy_(F.pad(gains[view], (unused, 0)))
    net.head.load_state_dict(state)
    held_out = images.predicted(best.logits[left_out], left_out.nonzero()[:, 1])
    return FittedHead(view, f"{view}, with {fitter.describe(best.option)}", history, held_out)


def _fold_masks(images: ImageSet, folds: int, seed: int, first_val: int) -> Tensor:
    """Mark each fold's held-out images. A large set has one fold: its validation images."""
    left_out = assign_folds(images, folds or _FOLDS, seed) == torch.arange(folds or _FOLDS)[:, None]
    if not folds and len(images) * len(images.classes) > _MOST_SCORES_TO_FOLD:
        is_val = ~torch.isin(images.group_ids, images.group_ids[:first_val])[None]
        left_out = is_val if is_val.any() else left_out[:1]
    return left_out[left_out.any(1)]


def _gain(variances: Tensor, *, one_scale: bool) -> Tensor:
    """Compute the factors that standardise features, one for all or one for each.

    The last layer keeps its own proportions. Joined layers have no scale in common.
    """
    floor = 0.01 * variances.mean() + 1e-12  # keeps a nearly dead feature from being blown up
    return (
        (variances.mean() if one_scale else variances).clamp_min(floor).rsqrt().expand_as(variances)
    )


def _cross_validate(
    fitter: HeadFitter, task: Task, left_out: Tensor, labels: Tensor, deadline: Deadline
) -> _Trial:
    """Try the fitter's options in order, for as long as the held-out loss falls."""
    truth, subsets = labels[left_out.nonzero()[:, 1]], ~left_out
    best = _Trial(inf, fitter.options[0], torch.empty(*left_out.shape, len(task.classes)))
    for option in fitter.options if len(truth) else ():
        logits = (scores := fitter.fit(subsets, option))[left_out]
        # Calibration will mend mere underconfidence, so it must not count against a penalty.
        loss = task.loss(
            logits / task.calibrate(logits, truth).temperature, task.targets(truth)
        ).item()
        if loss > best.loss * _IMPROVEMENT_RATIO or deadline.has_passed():
            return min(best, _Trial(loss, option, scores), key=lambda trial: trial.loss)
        best = _Trial(loss, option, scores)
    return best


def _learning_curve(
    fitter: HeadFitter, best: _Trial, images: ImageSet, left_out: Tensor, context: RunContext
) -> History:
    """Fit each fold to growing shares of its training images, and average over the folds."""
    ranks, labels, task = ranks_in_class(images, context.seed, "curve"), images.labels, images.task
    history: History = []
    for share in (*_CURVE_SHARES, 1) if len(left_out) else ():
        subsets = ~left_out & (ranks < (share * images.class_counts()[images.strata]).clamp_min(2))
        if not subsets.any(1).all() or (share < 1 and context.deadline.has_passed()):
            continue
        scores = best.logits if share == 1 else fitter.fit(subsets, best.option)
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

"""Fitting a new output layer on frozen features, with its settings chosen by cross-validation."""

from dataclasses import dataclass
from itertools import takewhile
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab import clock, progress
from convnetlab.calibration import fit_temperature
from convnetlab.data.imageset import ImageSet
from convnetlab.data.mapped import collect, portions
from convnetlab.data.splitting import assign_folds, ranks_in_class
from convnetlab.metrics import History, curve_point, mean_rows
from convnetlab.nets.sources import LAST, Source, Transferred
from convnetlab.transfer.learners import Learner, learner_for

_FOLDS = 5
_MOST_SCORES_TO_FOLD = 500_000  # images × classes; with more, one fold is evidence enough
_CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)
_WORTHWHILE = 0.99  # of the loss so far, that a weaker penalty or more features must get below
_ENOUGH_TO_CHOOSE_A_VIEW = 1500


@dataclass(frozen=True)
class FittedHead:
    view: str
    choice: str
    """What cross-validation chose, in words."""
    history: History
    """Results by the number of training images."""
    rows: Tensor
    """The images that were held out in some fold,"""
    logits: Tensor
    """and what they were given there."""


class _Tried(NamedTuple):
    loss: float
    option: float
    scores: Tensor


def held_out_parts(images: ImageSet, folds: int, seed: int, first_val: int) -> Tensor:
    """A mask for each fold. A large set has one: the images from `first_val` on, if any."""
    left_out = assign_folds(images, folds or _FOLDS, seed) == torch.arange(folds or _FOLDS)[:, None]
    if not folds and len(images) * len(images.classes) > _MOST_SCORES_TO_FOLD:
        is_val = ~torch.isin(images.group_ids, images.group_ids[:first_val])[None]
        left_out = is_val if is_val.any() else left_out[:1]
    return left_out[left_out.any(1)]


def fit_head(
    net: Transferred,
    source: Source,
    features: Tensor,
    images: ImageSet,
    left_out: Tensor,
    seed: int,
) -> FittedHead:
    """In place. Past a deadline, it keeps the best that it has found."""
    labels, classes = images.labels, len(images.classes)
    mean = features.mean(0)
    variances = torch.stack([(part - mean).square().sum(0) for part in portions(features)]).sum(0)
    gains = {
        view: _gain(variances[-width:] / len(features), one_scale=view == LAST)
        for view, width in net.views.items()
        if view == LAST or source.head != "knn"
    }

    def attempt(view: str, rows: slice) -> tuple[Learner, _Tried]:
        width, own = len(gains[view]), labels[rows]
        parts = ((p[:, -width:] - mean[-width:]) * gains[view] for p in portions(features[rows]))
        learner = learner_for(source, collect(parts, len(own)), own, classes)
        advance(1)
        return learner, _cross_validate(learner, left_out[:, rows], own)

    step = max(1, len(images) // _ENOUGH_TO_CHOOSE_A_VIEW)
    with progress.bar("Fitting the head", len(gains) + 1) as advance:
        view, (learner, best) = LAST, attempt(LAST, slice(None, None, step))
        for other in takewhile(_is_in_time, list(gains)[1:]):
            if (found := attempt(other, slice(None, None, step)))[1].loss < _WORTHWHILE * best.loss:
                view, (learner, best) = other, found
        if step > 1:
            learner, best = attempt(view, slice(None))
        history = _learning_curve(learner.afresh(), best, images, left_out, seed)
        learner.fit(torch.ones(1, len(images), dtype=torch.bool), best.option)

    unused, state = len(mean) - len(gains[view]), learner.state(best.option)
    if "examples" not in state:
        state["weight"] = F.pad(state["weight"], (unused, 0))
    net.mean.copy_(mean)
    net.gain.copy_(F.pad(gains[view], (unused, 0)))
    net.head.load_state_dict(state)
    choice = f"{view}, with {learner.describe(best.option)}"
    return FittedHead(view, choice, history, left_out.nonzero()[:, 1], best.scores[left_out])


def _is_in_time(_: object = None) -> bool:
    return clock.seconds_left() > 0


def _gain(variances: Tensor, *, one_scale: bool) -> Tensor:
    """The last layer keeps its own proportions. Joined layers have none in common."""
    floor = 0.01 * variances.mean() + 1e-12  # keeps a nearly dead feature from being blown up
    return (
        (variances.mean() if one_scale else variances).clamp_min(floor).rsqrt().expand_as(variances)
    )


def _cross_validate(learner: Learner, left_out: Tensor, labels: Tensor) -> _Tried:
    truth, subsets = labels.expand_as(left_out)[left_out], ~left_out
    best = _Tried(inf, learner.options[0], torch.empty(*left_out.shape, int(labels.max()) + 1))
    for option in learner.options if len(truth) else ():
        logits = (scores := learner.fit(subsets, option))[left_out]
        # Calibration will mend mere underconfidence, so it must not count against a penalty.
        loss = F.cross_entropy(logits / fit_temperature(logits, truth), truth).item()
        if loss > best.loss * _WORTHWHILE or not _is_in_time():
            return min(best, _Tried(loss, option, scores), key=lambda tried: tried.loss)
        best = _Tried(loss, option, scores)
    return best


def _learning_curve(
    learner: Learner, best: _Tried, images: ImageSet, left_out: Tensor, seed: int
) -> History:
    """Means over the folds, each fitted to growing shares of its own training images."""
    ranks, labels = ranks_in_class(images, seed, "curve"), images.labels
    history: History = []
    for share in (*_CURVE_SHARES, 1) if len(left_out) else ():
        subsets = ~left_out & (ranks < (share * images.class_counts()[labels]).clamp_min(2))
        if not subsets.any(1).all() or (share < 1 and not _is_in_time()):
            continue
        scores = best.scores if share == 1 else learner.fit(subsets, best.option)
        scores = scores / fit_temperature(scores[left_out], labels.expand_as(left_out)[left_out])
        folds = [
            [
                {"images": int(learned.sum())}
                | curve_point("train", own[learned], labels[learned])
                | curve_point("val", own[held], labels[held])
            ]
            for learned, held, own in zip(subsets, left_out, scores, strict=True)
        ]
        [row] = mean_rows(folds)
        if not history or round(row["images"]) > history[-1]["images"]:
            history.append(row | {"images": round(row["images"])})
    return history

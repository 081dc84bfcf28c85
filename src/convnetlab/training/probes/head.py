"""Fitting a new output layer on frozen features, with its settings chosen by cross-validation."""

from functools import partial

import torch
import torch.nn.functional as F

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.image_set import ImageSet
from convnetlab.models.backbones.base import LAST, Backbone, find_transfer_net
from convnetlab.models.classifier import Classifier
from convnetlab.training.context import RunContext
from convnetlab.training.probes.features import frozen_features
from convnetlab.training.probes.fitters import HeadFitter, fitter_for
from convnetlab.training.probes.linear import gain_for
from convnetlab.training.probes.patch_head import fit_patch_head
from convnetlab.training.probes.validation import (
    IMPROVEMENT_RATIO,
    FittedHead,
    Trial,
    cross_validate,
    fold_masks,
    learning_curve,
)
from convnetlab.training.recipe import Recipe
from convnetlab.utils.progress import track

_MOST_SCORES_TO_FOLD = 500_000  # images × classes; with more, one fold is evidence enough
_ENOUGH_TO_CHOOSE_A_VIEW = 1500


def fit_head(
    model: Classifier, recipe: Recipe, images: ImageSet, first_val: int, context: RunContext
) -> FittedHead:
    """Fit the head of a model with a backbone, in place. Past the deadline, keep the best so far.

    The images from row `first_val` on are validation images.
    """
    assert isinstance(recipe.net, Backbone)
    net, backbone, deadline = find_transfer_net(model), recipe.net, context.deadline
    if backbone.head == "patches":
        return fit_patch_head(model, recipe, images, first_val, context)
    is_large = len(images) * len(images.classes) > _MOST_SCORES_TO_FOLD
    left_out = fold_masks(images, recipe.data.folds, context.seed, first_val, is_large=is_large)
    features = frozen_features(model, images, context)
    mean = features.mean(0)
    variances = torch.stack([(part - mean).square().sum(0) for part in chunks(features)]).sum(0)
    gains = {
        view: gain_for(variances[-width:] / len(features), one_scale=view == LAST)
        for view, width in net.views.items()
        if view == LAST or backbone.head != "knn"
    }

    def attempt(view: str, rows: slice) -> tuple[HeadFitter, Trial]:
        width, labels = len(gains[view]), images.labels[rows]
        parts = ((p[:, -width:] - mean[-width:]) * gains[view] for p in chunks(features[rows]))
        fitter = fitter_for(backbone, collect(parts, len(labels)), labels, model.task, deadline)
        advance(1)
        return fitter, cross_validate(fitter, model.task, left_out[:, rows], labels, deadline)

    step = max(1, len(images) // _ENOUGH_TO_CHOOSE_A_VIEW)
    with track(context.progress, "Fitting the head", len(gains) + 1) as advance:
        view, (fitter, best) = LAST, attempt(LAST, slice(None, None, step))
        for other in list(gains)[1:]:
            if deadline.has_passed():
                break
            if (found := attempt(other, slice(None, None, step)))[
                1
            ].loss < IMPROVEMENT_RATIO * best.loss:
                view, (fitter, best) = other, found
        if step > 1:
            fitter, best = attempt(view, slice(None))
        refit = partial(fitter.without_warm_start().fit, option=best.option)
        history = learning_curve(refit, best.logits, images, left_out, context)
        fitter.fit(torch.ones(1, len(images), dtype=torch.bool), best.option)

    unused, state = len(mean) - len(gains[view]), fitter.state(best.option)
    if "examples" not in state:
        state["weight"] = F.pad(state["weight"], (unused, 0))
    net.mean.copy_(mean)
    net.gain.copy_(F.pad(gains[view], (unused, 0)))
    net.head.load_state_dict(state)
    held_out = images.predicted(best.logits[left_out], left_out.nonzero()[:, 1])
    return FittedHead(view, f"{view}, with {fitter.describe(best.option)}", history, held_out)

"""Fitting the `patches` head: many cheap experts on one pass of a backbone, weighed by stacking.

Every expert is linear in a summary that `PatchPooling` gives, so together they are one layer.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.image_set import ImageSet
from convnetlab.models.backbones.base import ALL, LAST, Backbone, TransferNet, find_transfer_net
from convnetlab.models.backbones.patches import PatchPooling, Projection, covariance, grid
from convnetlab.models.classifier import Classifier
from convnetlab.training.context import RunContext
from convnetlab.training.probes.experts import AttentionExpert, NamesExpert, RidgeExpert
from convnetlab.training.probes.features import frozen_features
from convnetlab.training.probes.fitters import Fitter
from convnetlab.training.probes.linear import gain_for
from convnetlab.training.probes.validation import (
    FittedHead,
    Trial,
    calibrated_loss,
    cross_validate,
    fold_masks,
    learning_curve,
)
from convnetlab.training.recipe import Recipe
from convnetlab.training.stacking import fit_stack, weighted_sum
from convnetlab.utils.deadline import Deadline
from convnetlab.utils.errors import TooLargeError
from convnetlab.utils.progress import track

_MOST_IMAGES, _MOST_CLASSES = 6000, 500
_MOST_IMAGES_TO_FOLD = 2500
_PATCHES_FOR_AXES = 8000
_SECONDS_FOR_NAMES, _SECONDS_A_NAME = 6, 0.15  # on one slow core


class _Expert(NamedTuple):
    name: str
    fitter: Fitter
    columns: slice
    """Of `PatchPooling`'s output, which it reads."""
    queries: Tensor | None = None
    """The layer's parameter that it trains too."""


class _Fitted(NamedTuple):
    expert: _Expert
    best: Trial
    temperature: float
    state: dict[str, Tensor]
    """Of its fit to all images."""


def can_fit(images: ImageSet) -> bool:
    """Say whether the set is small enough, since the experts' work grows faster than it does."""
    return len(images) <= _MOST_IMAGES and len(images.classes) <= _MOST_CLASSES


def fit_patch_head(
    model: Classifier, recipe: Recipe, images: ImageSet, first_val: int, context: RunContext
) -> FittedHead:
    """Fit the head in place. Past the deadline, or with nothing held out, it skips experts."""
    assert isinstance(recipe.net, Backbone)
    if not can_fit(images):
        raise TooLargeError(
            f"head=patches takes up to {_MOST_IMAGES:,} images of {_MOST_CLASSES} classes. "
            "Set head=softmax."
        )
    is_large = len(images) > _MOST_IMAGES_TO_FOLD
    left_out = fold_masks(images, recipe.data.folds, context.seed, first_val, is_large=is_large)
    net, task, rows = find_transfer_net(model), model.task, left_out.nonzero()[:, 1]
    features, labels = frozen_features(model, images, context), images.labels[rows]
    assert isinstance(net.pooling, PatchPooling)
    net.pooling.cpu()

    fitted: list[_Fitted] = []
    with track(context.progress, "Fitting the head", 3 * len(net.pooling.shapes) + 4) as advance:
        for expert in _experts(net, recipe.net, features, images, context):
            fitted.append(_fit_expert(expert, images, left_out, context.deadline))
            advance(1)
            if context.deadline.has_passed() or not len(rows):
                break
        logits = torch.stack([one.best.logits / one.temperature for one in fitted])
        weights, held_out = fit_stack(task, logits[:, left_out], labels, images.group_ids[rows])
        used = [(one, weight) for one, weight in zip(fitted, weights, strict=True) if weight > 0]

        def refit(subsets: Tensor) -> Tensor:
            parts = [
                w / f.temperature * f.expert.fitter.fit(subsets, f.best.option) for f, w in used
            ]
            return torch.stack(parts).sum(0)

        history = learning_curve(refit, weighted_sum(weights, logits), images, left_out, context)

    _write_weights(net, used)
    net.pooling.to(model.device)
    ratio = fitted[0].best.loss / max(calibrated_loss(task, held_out, labels), 1e-6)
    predictions = images.predicted(held_out, rows)
    return FittedHead(ALL, _describe(used), history, predictions, ratio if len(rows) else 1)


def _fit_expert(expert: _Expert, images: ImageSet, left_out: Tensor, deadline: Deadline) -> _Fitted:
    """Cross-validate and calibrate an expert, and fit it to all images."""
    fitter, task, nothing = expert.fitter, images.task, left_out.new_zeros(1, len(images))
    if len(fitter.options) > 1:
        best = cross_validate(fitter, task, left_out, images.labels, deadline)
        fitter.fit(~nothing, best.option)
    else:  # with nothing to choose, one pass serves both
        best = cross_validate(fitter, task, torch.cat([left_out, nothing]), images.labels, deadline)
        best = best._replace(logits=best.logits[:-1])
    calibration = task.calibrate(best.logits[left_out], images.labels[left_out.nonzero()[:, 1]])
    return _Fitted(expert, best, calibration.temperature, fitter.state(best.option))


def _experts(
    net: TransferNet, backbone: Backbone, features: Tensor, images: ImageSet, context: RunContext
) -> Iterator[_Expert]:
    """Make the experts one by one, the cheapest first. On the way, fit the layer's projections."""
    pooling, targets = net.pooling, images.task.targets(images.labels)
    assert isinstance(pooling, PatchPooling)
    raw_maps, pooled = pooling.split(features)
    pooled, last = pooled.float(), slice(-net.views[LAST], None)
    yield _Expert("the last layer", RidgeExpert(pooled[:, last], targets), last)
    has_time = context.deadline.seconds_left() > _SECONDS_FOR_NAMES + _SECONDS_A_NAME * len(
        images.classes
    )
    if has_time and (names := backbone.embed_names(images.classes)) is not None:
        yield _Expert("the classes' names", NamesExpert(pooled[:, last], names), last)
    everything = RidgeExpert(pooled, targets, one_scale=False)
    yield _Expert("early and late layers", everything, slice(-pooled.shape[1], None))

    maps = []
    for projection, raw in zip(pooling.projections, raw_maps, strict=True):
        assert isinstance(projection, Projection)
        _fit_projection(projection, raw)
        maps.append(collect((projection(part.float()) for part in chunks(raw)), len(raw)))
    summaries = [
        (name, torch.cat([summarise(part) for part in chunks(values)]))
        for name, summarise in (("layout", grid), ("texture", covariance))
        for values in maps
    ]
    widths = [q.numel() for q in pooling.queries] + [values.shape[1] for _, values in summaries]
    columns = [slice(*ends) for ends in pairwise([0, *accumulate(widths)])]
    for (name, values), own in zip(summaries, columns[len(pooling.queries) :], strict=True):
        yield _Expert(name, RidgeExpert(values, targets), own)
    sources = [*([values] for values in maps), maps]
    for source, queries, own in zip(sources, pooling.queries, columns, strict=False):
        fitter = AttentionExpert(source, targets, images.task, context)
        yield _Expert("single patches", fitter, own, queries)


def _fit_projection(projection: Projection, maps: Tensor) -> None:
    """Set it to the patches' principal axes, half whitened so that the weak ones count too."""
    step = max(1, len(maps) * maps.shape[2:].numel() // _PATCHES_FOR_AXES)
    patches = maps[::step].movedim(1, 3).flatten(0, 2).float()
    mean, gain = patches.mean(0), gain_for(patches.var(0, correction=0), one_scale=False)
    patches, count = (patches - mean) * gain, projection.weight.shape[1]
    values, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
    axes = (axes * values.clamp_min(1e-3) ** -0.25).flip(1)[:, :count]
    projection.mean.copy_(mean)
    projection.weight.copy_(gain[:, None] * axes / (patches @ axes).std().clamp_min(1e-6))


@torch.no_grad()
def _write_weights(net: TransferNet, used: list[tuple[_Fitted, Tensor]]) -> None:
    """Add up the experts' last fits in the net's output layer."""
    total = {name: torch.zeros(value.shape) for name, value in net.head.state_dict().items()}
    for fitted, weight in used:
        expert, state, scale = fitted.expert, fitted.state, weight / fitted.temperature
        total["weight"][:, expert.columns] += scale * state["weight"]
        total["bias"] += scale * state["bias"]
        if expert.queries is not None:
            expert.queries.copy_(state["queries"])
    net.head.load_state_dict(total)


def _describe(used: list[tuple[_Fitted, Tensor]]) -> str:
    """Name what the head reads, with each part's share of the weight."""
    shares, total = Counter[str](), sum(float(weight) for _, weight in used)
    for fitted, weight in used:
        shares[fitted.expert.name] += round(100 * float(weight) / total)
    named = (f"{name} ({share}%)" for name, share in shares.most_common() if share)
    return ", ".join(named)

"""A proxy run: a tiny net, trained in a second or two, that predicts how a full run would do."""

from dataclasses import replace
from math import sqrt
from typing import NamedTuple

from convnetlab.data.image_set import Splits
from convnetlab.data.splitting import assign_folds
from convnetlab.selection.search import CANDIDATE_FAILURES, ModelSearch
from convnetlab.tasks.calibration import class_weights
from convnetlab.training.recipe import Recipe
from convnetlab.utils.stats import wilson_interval

_COARSE = {"widths": [16, 32, 48], "size": 17, "steps": 100, "batch_size": 128, "translate": 1}
_FINE = {"widths": [16, 16, 32, 48], "size": 64, "steps": 100, "batch_size": 32, "translate": 2}
_LEAST_IMAGES, _HELD_OUT_IMAGES, _MOST_IMAGES = 110, 600, 15_000
_LEAST_SECONDS = 10
_EASY_ERROR = 0.03
_SMALLEST_FOR_PROBES = 20  # in pixels a side


class ProxyRun(NamedTuple):
    """The result of a proxy run."""

    error: float
    """With rare classes weighted up, so that ignoring them does not look easy."""
    use_flips: bool
    """Whether a mirror image is a fair example. For digits and text it is not."""


def pretraining_may_help(data: Splits, proxy: ProxyRun | None) -> bool:
    """Say whether to try pretrained nets: not if the images are tiny, or the task is easy."""
    return data.format.side >= _SMALLEST_FOR_PROBES and not (proxy and proxy.error < _EASY_ERROR)


def run_proxy(search: ModelSearch, *, fine: bool = False) -> ProxyRun | None:
    """Train and score the tiny net. Return None if there are too few images, or too little time."""
    pool, seed = search.data.pool, search.context.seed
    pool = pool.sample(_MOST_IMAGES, seed, "pilot") if len(pool) > _MOST_IMAGES else pool
    is_held = assign_folds(pool, max(3, len(pool) // _HELD_OUT_IMAGES), seed) == 0
    if len(pool) < _LEAST_IMAGES or is_held.sum() < 20 or search.seconds_left() < _LEAST_SECONDS:
        return None
    held = pool.take(is_held)
    data = replace(search.data, train=pool.take(~is_held), val=pool.take(slice(0)))
    try:
        recipe = Recipe(**(_FINE if fine else _COARSE))
        model = search.fit(recipe, data, replace(search.context, progress=None)).model
    except CANDIDATE_FAILURES:
        return None
    plain, mirrored = (
        held.predicted(
            model.task.activate(model.predictor().predict_batches(images))
        ).is_right.double()
        for images in (held.images, held.images.flip(3))
    )
    flip_cost = (plain - mirrored).mean()
    standard_error = (plain - mirrored).std() / sqrt(len(held))
    majority = held.class_counts().max() / len(held)
    has_learned = wilson_interval(plain.sum().item(), len(held))[0] > majority
    use_flips = bool(has_learned and flip_cost <= min(3 * standard_error, 0.15 * plain.mean()))
    search.log.note(
        f"A small trial net got {plain.mean():.0%} of {len(held):,} held-out images right and "
        f"{mirrored.mean():.0%} of their mirror images, so flips are "
        f"{'on' if use_flips else 'off'}."
    )
    weights = class_weights(held.class_counts(), balance=0.5)[held.strata]
    return ProxyRun(1 - (weights @ plain.float() / weights.sum()).item(), use_flips)

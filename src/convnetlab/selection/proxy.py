"""A proxy run: a tiny net, trained in a second or two, that shows what a full run would bring."""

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
_LEAST_IMAGES, _IMAGES_TO_JUDGE_ON, _MOST_IMAGES = 110, 600, 15_000
_LEAST_SECONDS = 10
_EASY = 0.03
_SMALLEST_FOR_PROBES = 20  # in pixels a side


class ProxyRun(NamedTuple):
    error: float
    """With rare classes weighted up, so that ignoring them does not look easy."""
    mirrors: bool
    """Whether a mirror image is a fair example. For digits and text it is not."""


def pretraining_may_help(data: Splits, proxy: ProxyRun | None) -> bool:
    """Not if the images are too small to recognise anything in, or leave too little to win."""
    return data.format.side >= _SMALLEST_FOR_PROBES and not (proxy and proxy.error < _EASY)


def run_proxy(search: ModelSearch, *, fine: bool = False) -> ProxyRun | None:
    """Train and judge the tiny net. Return None if there are too few images, or too little time."""
    pool, seed = search.data.pool, search.context.seed
    pool = pool.sample(_MOST_IMAGES, seed, "pilot") if len(pool) > _MOST_IMAGES else pool
    is_held = assign_folds(pool, max(3, len(pool) // _IMAGES_TO_JUDGE_ON), seed) == 0
    if len(pool) < _LEAST_IMAGES or is_held.sum() < 20 or search.seconds_left() < _LEAST_SECONDS:
        return None
    held = pool.take(is_held)
    data = replace(search.data, train=pool.take(~is_held), val=pool.take(slice(0)))
    try:
        recipe, context = (
            Recipe(**(_FINE if fine else _COARSE)),
            replace(search.context, progress=None),
        )
        model = search.fit(recipe, data, context).model
    except CANDIDATE_FAILURES:
        return None
    plain, mirrored = (
        held.predicted(
            model.task.activate(model.predictor().predict_batches(images))
        ).is_right.double()
        for images in (held.images, held.images.flip(3))
    )
    loss, noise = (plain - mirrored).mean(), (plain - mirrored).std() / sqrt(len(held))
    majority = held.class_counts().max() / len(held)
    has_learned = wilson_interval(plain.sum().item(), len(held))[0] > majority
    mirrors = bool(has_learned and loss <= min(3 * noise, 0.15 * plain.mean()))
    search.log.note(
        f"A small trial net got {plain.mean():.0%} of {len(held):,} held-out images right and "
        f"{mirrored.mean():.0%} of their mirror images, so flips are {'on' if mirrors else 'off'}."
    )
    weights = class_weights(held.class_counts(), balance=0.5)[held.strata]
    return ProxyRun(1 - (weights @ plain.float() / weights.sum()).item(), mirrors)

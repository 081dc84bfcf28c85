"""A proxy run: a quick model that shows how hard the data is, and which symmetries it has."""

from dataclasses import replace
from math import sqrt
from typing import NamedTuple

from torch import Tensor

from convnetlab.data.image_set import Splits
from convnetlab.data.splitting import assign_folds
from convnetlab.selection.search import CANDIDATE_FAILURES, ModelSearch
from convnetlab.tasks.calibration import class_weights
from convnetlab.training.recipe import Recipe
from convnetlab.utils.stats import wilson_interval

_TINY_NET = {"widths": [16, 32, 48], "size": 17, "steps": 100, "batch_size": 128, "translate": 1}
_LEAST_IMAGES, _HELD_OUT_IMAGES, _MOST_IMAGES = 110, 600, 15_000
_HELD_OUT_FOR_A_PROBE = 100  # each takes a pass of the backbone for each symmetry
_LEAST_SECONDS = 10
_EASY_ERROR = 0.03
SMALLEST_FOR_PROBES = 20
"""In pixels a side."""


class ProxyRun(NamedTuple):
    """The result of a proxy run."""

    error: float
    """With rare classes weighted up, so that ignoring them does not look easy."""
    has_mirror_images: bool
    """Whether a mirror image is a fair example. For digits and signs it is not."""
    has_no_up: bool
    """Whether an image that is turned over and on its side is one too, as for cells."""


def pretraining_may_help(data: Splits, proxy: ProxyRun | None) -> bool:
    """Say whether to try pretrained nets: not if the images are tiny, or the task is easy."""
    return data.format.side >= SMALLEST_FOR_PROBES and not (proxy and proxy.error < _EASY_ERROR)


def run_proxy(search: ModelSearch, probe: Recipe | None = None) -> ProxyRun | None:
    """Fit a tiny net, or else the probe, and score it on plain, mirrored and turned images.

    Return None if there are too few images, or too little time.
    """
    pool, context = search.data.pool, replace(search.context, progress=None)
    pool = pool.sample(_MOST_IMAGES, context.seed, "pilot") if len(pool) > _MOST_IMAGES else pool
    folds = max(3, len(pool) // (_HELD_OUT_FOR_A_PROBE if probe else _HELD_OUT_IMAGES))
    is_held = assign_folds(pool, folds, context.seed) == 0
    if len(pool) < _LEAST_IMAGES or is_held.sum() < 20 or search.seconds_left() < _LEAST_SECONDS:
        return None
    held = pool.take(is_held)
    data = replace(search.data, train=pool.take(~is_held), val=pool.take(slice(0)))

    def rights(images: Tensor) -> Tensor:
        return result.predict(held.like(images, held.labels), context).is_right.double()

    def is_harmless(changed: Tensor) -> bool:
        costs = plain - changed
        return bool(costs.mean() <= min(3 * costs.std() / sqrt(len(held)), 0.15 * plain.mean()))

    try:
        result = search.fit(probe or Recipe(**_TINY_NET), data, context)
        plain, mirrored = rights(held.images), rights(held.images.flip(3))
        majority = held.class_counts().max() / len(held)
        has_learned = bool(wilson_interval(plain.sum().item(), len(held))[0] > majority)
        mirrors = has_learned and is_harmless(mirrored)
        is_square = data.format.height == data.format.width
        turns = held.images.flip(2), held.images.rot90(1, (2, 3))
        has_no_up = mirrors and is_square and all(is_harmless(rights(one)) for one in turns)
    except CANDIDATE_FAILURES:
        return None
    search.log.note(
        f"A trial model got {plain.mean():.0%} of {len(held):,} held-out images right and "
        f"{mirrored.mean():.0%} of their mirror images, so flips are {'on' if mirrors else 'off'}."
        + " Turning them does no harm either."
        * has_no_up
    )
    weights = class_weights(held.class_counts(), balance=0.5)[held.strata]
    return ProxyRun(1 - (weights @ plain.float() / weights.sum()).item(), mirrors, has_no_up)

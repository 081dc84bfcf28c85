"""Foreseeing how long a run takes, from a few steps of it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from convnetlab.data.image_set import Splits
from convnetlab.runs.provenance import with_sources
from convnetlab.training.context import RunContext
from convnetlab.training.fit_model import build_model
from convnetlab.training.loop import train
from convnetlab.training.monitor import TRAINING_IMAGES_CHECKED
from convnetlab.training.recipe import Recipe
from convnetlab.utils.errors import DivergedError

_FEW, _MORE = 2, 10


def estimate_time(recipe: Recipe, data: Splits, context: RunContext) -> float:
    """Estimate a run's seconds. A recipe that cannot run on this data raises its error here."""
    images, training = recipe.data.subset(data.train, seed=0), recipe.training
    batch = images.take(slice(training.schedule.batch_size if training else 16))
    context = replace(with_sources(context, [recipe]), progress=None)
    _, model = build_model(recipe, replace(data, train=batch), context)
    predicting = min(model.predictor().seconds_per_image(batch.images) for _ in range(2))
    predictions = len(data.val) + len(data.test)
    if not training:
        return predicting * (len(images) + predictions)

    def steps(count: int) -> float:
        schedule = training.schedule.model_copy(update={"steps": count, "patience": 0})
        examples = batch.take(
            torch.arange(max(2, _MORE * len(batch) // training.copies)) % len(batch)
        )
        brief = replace(training, schedule=schedule)
        with suppress(DivergedError):
            return _seconds(
                lambda: train(model, brief, replace(data, train=examples, val=batch), context)
            )
        return 0

    steps(_FEW)  # the first steps are slow
    per_step = max(0, steps(_MORE) - steps(_FEW)) / (_MORE - _FEW)
    total = training.schedule.total_steps(len(images) * training.copies)
    predictions += 2 * (len(data.val) + min(len(images), TRAINING_IMAGES_CHECKED))
    return (per_step * total + predicting * predictions) * (1 + recipe.data.folds)


def in_words(seconds: float) -> str:
    """Write a rough duration, such as `7 min`."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started

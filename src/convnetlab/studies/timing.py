"""Foreseeing how long a run takes, from a few steps of it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from convnetlab import progress
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.errors import DivergedError
from convnetlab.learn import prepare
from convnetlab.recipe import Recipe
from convnetlab.train.loop import CHECKS, train
from convnetlab.train.monitor import TRAINING_IMAGES_CHECKED

_FEW, _MORE = 2, 10


def rehearse(recipe: Recipe, data: Splits, conditions: Conditions) -> float:
    """The seconds to expect. A recipe that cannot run on this data raises its error here."""
    images, training = recipe.sample.of(data.train, seed=0), recipe.training
    batch = images.take(slice(training.schedule.batch_size if training else 16))
    _, model = prepare(recipe, replace(data, train=batch), conditions)
    predicting = min(_seconds(partial(model.sweep, model, batch.images)) for _ in range(2))
    predictions = len(data.val) + len(data.test)
    if not training:
        return predicting / len(batch) * (len(images) + predictions)

    def steps(count: int) -> float:
        schedule = training.schedule.model_copy(update={"steps": count, "patience": 0})
        examples = batch.take(
            torch.arange(max(2, _MORE * len(batch) // training.copies)) % len(batch)
        )
        brief = replace(training, schedule=schedule)
        with progress.quiet(), suppress(DivergedError):
            return _seconds(
                lambda: train(model, brief, replace(data, train=examples, val=batch), conditions)
            )
        return 0

    steps(_FEW)  # the first steps are slow
    per_step = max(0, steps(_MORE) - steps(_FEW)) / (_MORE - _FEW)
    total = training.schedule.total_steps(len(images) * training.copies)
    predictions += CHECKS * (len(data.val) + min(len(images), TRAINING_IMAGES_CHECKED))
    return (per_step * total + predicting / len(batch) * predictions) * (1 + recipe.sample.folds)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started

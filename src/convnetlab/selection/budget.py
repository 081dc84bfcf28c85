"""Fitting one recipe within its share of the time that is left."""

from collections.abc import Callable
from dataclasses import replace

from convnetlab.data.image_set import Splits
from convnetlab.models.backbones.timm import TimmBackbone, published_settings
from convnetlab.training.context import RunContext
from convnetlab.training.recipe import Recipe
from convnetlab.training.result import FitResult
from convnetlab.utils.deadline import Deadline, OutOfTimeError

Fit = Callable[[Recipe, Splits, RunContext], FitResult]

SECONDS_TO_SAVE = 2
"""Kept back from the budget to save the run and write its report."""

_SECONDS_TO_START = 1
_FEWEST_STEPS = 10


def fit_in_time(
    fit: Fit, recipe: Recipe, data: Splits, context: RunContext, reserve: float
) -> FitResult:
    """Fit a recipe before the deadline. If it would be late, drop its folds and then cut steps.

    Time is left to predict the test images with it, and `reserve` seconds in any case.
    """
    if isinstance(recipe.net, TimmBackbone):
        published_settings(recipe.model)  # timm is slow to import, so do it before timing starts
    shortened_from = 0
    while True:
        limited = context.within(_seconds_for_fit(recipe, data, context.deadline, reserve))
        try:
            limited.deadline.require(_SECONDS_TO_START)
            result = fit(recipe, data, limited)
            break
        except OutOfTimeError as error:
            if recipe.training and recipe.data.folds:
                recipe = recipe.change(folds=0)
            elif (
                recipe.training and error.share and (steps := _steps(recipe, data)) > _FEWEST_STEPS
            ):
                shortened_from = shortened_from or steps
                recipe = recipe.change(steps=max(int(0.8 * error.share * steps), _FEWEST_STEPS))
            else:
                raise
    if not shortened_from:
        return result
    note = f"To fit the budget, training was shortened from {shortened_from:,} steps."
    return replace(result, notes=(note, *result.notes))


def _seconds_for_fit(recipe: Recipe, data: Splits, deadline: Deadline, reserve: float) -> float:
    """Divide the time between fitting and later predictions, by their numbers of passes."""
    work, later = len(data.pool), len(data.test)
    if recipe.training:
        work = 3 * _steps(recipe, data) * recipe.training.schedule.batch_size
        later += len(data.val)
    left = deadline.seconds_left()
    share = ((left - SECONDS_TO_SAVE) * work + _SECONDS_TO_START * later) / (work + later)
    return min(share, left - reserve)


def _steps(recipe: Recipe, data: Splits) -> int:
    assert recipe.training
    return recipe.training.schedule.total_steps(len(data.train) * recipe.training.copies)

"""The fit of one calibrated model, from a recipe and a seed. The test set plays no part here."""

import time
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from convnetlab.data.image_set import Splits
from convnetlab.data.splitting import assign_folds
from convnetlab.models.backbones.earlier_run import RunBackbone
from convnetlab.models.classifier import Classifier, Ensemble
from convnetlab.models.modules import copy_of
from convnetlab.tasks.predictions import Predictions, find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.history import mean_rows
from convnetlab.training.loop import train
from convnetlab.training.probes.features import logits_with_cache
from convnetlab.training.probes.head import fit_head
from convnetlab.training.recipe import Recipe
from convnetlab.training.result import FitResult, FoldModel
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.errors import InputError

_NOT_CALIBRATED = (
    "No image could be held out, so nothing was compared and confidence is not calibrated."
)


def fit_model(recipe: Recipe, data: Splits, context: RunContext) -> FitResult:
    """Fit a head on frozen features or train a net, as the recipe says, and calibrate it."""
    started, learned_from = time.perf_counter(), data
    if not recipe.data.use_val:
        learned_from = replace(data, train=recipe.data.subset(data.train, context.seed))
    if recipe.training is None:
        result = _fit_probe(recipe, learned_from, context)
    else:
        train_net = _cross_validate_net if recipe.data.folds else _train_net
        result = calibrate_net(train_net(recipe, learned_from, context), recipe, data, context)
    notes = result.notes if len(result.held_out) else (*result.notes, _NOT_CALIBRATED)
    return replace(result, seconds=time.perf_counter() - started, notes=notes)


def build_model(recipe: Recipe, data: Splits, context: RunContext) -> tuple[ModelSpec, Classifier]:
    """Build the recipe's model on the context's device, ready to learn from the data."""
    source_spec = source = seen = None
    if isinstance(recipe.net, RunBackbone):
        source_spec, source = context.sources[recipe.net.folder]
        seen = source.seen
        while isinstance(source.net, Ensemble):  # of an ensemble, use the first member
            source_spec, source = source_spec.members[0], cast(Classifier, source.net[0])
        source = copy_of(source)
    spec = ModelSpec.for_data(recipe, data, source_spec)
    model = spec.initialise(data.train, context.seed, context.hardware, context.module, source)
    model.seen = seen
    return spec, model.to(context.hardware.device)


def calibrate_net(
    result: FitResult, recipe: Recipe, data: Splits, context: RunContext
) -> FitResult:
    """Predict a trained net's held-out images with the recipe's views, and calibrate on them.

    The recipe may differ from the one that it was trained by in how it is evaluated, as by `tta`.
    """
    spec, logits, rows = result.spec.model_copy(update={"recipe": recipe}), [], []
    for fold_model, ids in result.fold_models:
        rows.append(find_rows(ids, data.pool.ids))
        predictor = spec.wrap(fold_model).predictor(context.progress)
        logits.append(predictor.logits(data.pool.take(rows[-1]).images))
    model = spec.wrap(result.model)
    held_out = data.pool.predicted(torch.cat(logits), torch.cat(rows))
    held_out = _calibrate(model, held_out, result.class_counts, recipe)
    return replace(result, model=model, spec=spec, held_out=held_out)


def _fit_probe(recipe: Recipe, data: Splits, context: RunContext) -> FitResult:
    """Fit a head on frozen features, with settings that cross-validation chooses."""
    spec, model = build_model(recipe, data, context)
    images = data.pool if recipe.data.use_val else data.train
    head = fit_head(model, recipe, images, len(data.train), context)
    in_folds = head.held_out.take(~torch.isin(head.held_out.ids, data.known_ids))
    if recipe.data.use_val:
        held_out = _calibrate(model, in_folds, images.class_counts(), recipe)
    else:  # the validation images stay apart, to compare it with trained nets on them
        val = data.val.predicted(logits_with_cache(model, [model], data.val, context))
        both = _calibrate(
            model, in_folds + val.take(_is_unseen(data)), images.class_counts(), recipe
        )
        held_out = both.take(torch.arange(len(in_folds), len(both)))
    notes = [f"The output layer reads {head.choice}."]
    if context.deadline.has_passed():
        notes.append("The budget cut its fitting short, so the recipe would fit it further.")
    return FitResult(
        model,
        spec,
        held_out,
        head.history,
        images.class_counts(),
        passes=len(data.train) + len(data.val),
        notes=tuple(notes),
        feature_view=head.view,
        last_layer_loss=head.last_layer_loss,
    )


def _train_net(recipe: Recipe, data: Splits, context: RunContext) -> FitResult:
    """Train one net. Its `held_out` stays empty until `calibrate_net` fills it."""
    assert recipe.training
    spec, model = build_model(recipe, data, context)
    if recipe.net.is_trained:  # gradients from a random head would wreck the features
        fit_head(model, recipe, data.train, len(data.train), context)
    use_val = recipe.data.use_val and not recipe.data.folds
    outcome = train(model, recipe.training, data, context, use_val=use_val)
    before_val = copy_of(model) if outcome.before_val else model
    if outcome.before_val:
        before_val.net.load_state_dict(outcome.before_val)
    cut = "The budget cut training short, so the recipe would train for longer."
    return FitResult(
        model,
        spec,
        data.val.predicted(torch.empty(0, len(data.classes)), slice(0)),
        outcome.history,
        (data.pool if outcome.before_val else data.train).class_counts(),
        passes=round(3 * outcome.history[-1]["epoch"] * len(data.train) * recipe.training.copies),
        notes=(cut,) if outcome.cut_short else (),
        fold_models=(FoldModel(before_val, data.val.ids[_is_unseen(data)]),),
    )


def _cross_validate_net(recipe: Recipe, data: Splits, context: RunContext) -> FitResult:
    """Train a net for each fold, to give the held-out predictions, and one more on all images."""
    pool, folds = data.pool, assign_folds(data.pool, recipe.data.folds, context.seed)
    parts: list[FitResult] = []
    for fold in folds[folds >= 0].unique():
        split = replace(data, train=pool.take(folds != fold), val=pool.take(folds == fold))
        seconds = context.deadline.seconds_left() / (recipe.data.folds + 1.5 - len(parts))
        parts.append(_train_net(recipe, split, context.within(seconds)))
    if not parts:
        raise InputError("folds needs a class with two or more different images.")
    whole = _train_net(recipe, replace(data, train=pool, val=pool.take(slice(0))), context)
    return replace(
        whole,
        history=mean_rows([part.history for part in parts]),
        passes=sum(part.passes for part in (*parts, whole)),
        notes=tuple({note for part in (*parts, whole) for note in part.notes}),
        fold_models=tuple(part.fold_models[0] for part in parts),
    )


def _is_unseen(data: Splits) -> Tensor:
    """Mark the validation images that neither training nor a source run has seen the group of."""
    in_training = torch.isin(data.val.group_ids, data.train.group_ids)
    return ~in_training & ~torch.isin(data.val.ids, data.known_ids)


def _calibrate(
    model: Classifier, logits: Predictions, counts: Tensor, recipe: Recipe
) -> Predictions:
    """Calibrate the model in place on predictions that hold logits, and return them activated."""
    task = model.task
    model.eval().set_calibration(
        task.calibrate(logits.outputs, logits.labels, counts, recipe.data.balance)
    )
    return replace(logits, outputs=task.activate(model.calibrated(logits.outputs)))

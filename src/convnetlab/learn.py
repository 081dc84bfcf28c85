"""One recipe, one seed, one calibrated model. The test set plays no part here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from convnetlab import clock
from convnetlab.blueprint import Blueprint
from convnetlab.calibration import calibrate, fit_temperature
from convnetlab.classifier import Classifier, Committee
from convnetlab.conditions import Conditions
from convnetlab.data.imageformat import ImageFormat
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.splitting import assign_folds
from convnetlab.errors import InputError
from convnetlab.freezing import copy_of
from convnetlab.metrics import History, mean_rows
from convnetlab.nets.sources import EarlierRun, Source, transferred_in
from convnetlab.recipe import Recipe
from convnetlab.run import open_run
from convnetlab.train.loop import train
from convnetlab.transfer.features import features_of
from convnetlab.transfer.head import FittedHead, fit_head, held_out_parts


class HeldOut(NamedTuple):
    """Predictions for images of the pool, each from a model that had not learned from it."""

    rows: Tensor
    probabilities: Tensor

    def of(self, rows: Tensor) -> Tensor:
        """For these rows. One that was never held out has even chances."""
        classes = self.probabilities.shape[1]
        count = 1 + max(
            map(int, (part.max() for part in (rows, self.rows) if len(part))), default=0
        )
        found = torch.full((count, classes), 1 / classes)
        return found.index_copy_(0, self.rows, self.probabilities)[rows]


class Judge(NamedTuple):
    """A model in the making, and the rows of the pool that it had not learned from."""

    model: Classifier
    rows: Tensor


@dataclass(frozen=True)
class Learned:
    model: Classifier
    blueprint: Blueprint
    history: History
    held_out: HeldOut
    counts: Tensor
    """How many images of each class it learned from."""
    passes: int
    """The work that it took, counted in predictions of one image."""
    seconds: float = 0
    notes: tuple[str, ...] = ()
    view: str = ""
    """For frozen features: which of them the head reads."""
    judges: tuple[Judge, ...] = ()
    members: tuple["Learned", ...] = ()

    def val_probabilities(self, data: Splits) -> Tensor:
        return self.held_out.of(torch.arange(len(data.val)) + len(data.train))

    def probabilities(self, images: ImageSet) -> Tensor:
        """As the model gives them; but frozen features may come from the cache."""
        if self.members:
            logits = _log_mean([member.probabilities(images) for member in self.members])
        elif self.view:
            logits = _probe_logits(self.model, images)
        else:
            return self.model.probabilities(images.images)
        logits = self.model.calibrated(logits.to(self.model.temperature)).cpu()
        return self.model.settled(logits, images.images).softmax(1)


def learn(recipe: Recipe, data: Splits, conditions: Conditions) -> Learned:
    started = time.perf_counter()
    own = replace(data, train=recipe.sample.of(data.train, conditions.seed))
    method = _probe if not recipe.training else _in_folds if recipe.sample.folds else _train
    learned = method(recipe, data if recipe.sample.use_val else own, conditions, len(data.train))
    if learned.judges:
        learned = judged(learned, recipe, data)
    doubt = "No image could be held out, so nothing was compared and confidence is not calibrated."
    notes = learned.notes if len(learned.held_out.rows) else (*learned.notes, doubt)
    return replace(learned, seconds=time.perf_counter() - started, notes=notes)


def judged(learned: Learned, recipe: Recipe, data: Splits) -> Learned:
    """The same trained weights, framed and calibrated as this recipe says."""
    blueprint = learned.blueprint.model_copy(update={"recipe": recipe.settings()})
    model, logits = blueprint.around(learned.model), []
    for judge, rows in learned.judges:
        logits.append(blueprint.around(judge).logits(data.pool.take(rows).images))
    rows = torch.cat([rows for _, rows in learned.judges])
    is_fair = ~torch.isin(data.pool.ids[rows], data.known_ids)
    rows, fair_logits = rows[is_fair], torch.cat(logits)[is_fair]
    held_out = _calibrate(model, recipe, fair_logits, data.pool.labels[rows], learned.counts)
    return replace(learned, model=model, blueprint=blueprint, held_out=HeldOut(rows, held_out))


def together(members: Sequence[Learned], data: Splits) -> Learned:
    """The mean of the members' probabilities, calibrated on the images that all held out."""
    rows = members[0].held_out.rows
    for member in members:
        rows = rows[torch.isin(rows, member.held_out.rows)]
    held_out = [member.held_out.of(rows) for member in members]
    model = calibrated_ensemble(
        [member.model for member in members], data.format, held_out, data.pool.labels[rows]
    )
    blueprint = Blueprint(
        classes=data.classes,
        image_format=data.format,
        size=data.format.size,
        members=tuple(member.blueprint for member in members),
    )
    return Learned(
        model,
        blueprint,
        members[0].history,
        HeldOut(rows, ensemble_probabilities(model, held_out)),
        torch.stack([member.counts for member in members]).amax(0),
        min(member.passes for member in members),
        sum(member.seconds for member in members),
        members=tuple(members),
    )


def calibrated_ensemble(
    members: Sequence[Classifier],
    image_format: ImageFormat,
    held_out: Sequence[Tensor],
    labels: Tensor,
) -> Classifier:
    """Average the members, and fit a temperature to their probabilities for held-out images."""
    model = Classifier(Committee(members), members[0].classes, image_format)
    model.temperature.fill_(fit_temperature(_log_mean(held_out), labels))
    return model.to(members[0].temperature.device).eval()


def ensemble_probabilities(ensemble: Classifier, of_members: Sequence[Tensor]) -> Tensor:
    """What an ensemble answers, given what its members do."""
    return (_log_mean(of_members) / ensemble.temperature.item()).softmax(1)


def prepare(recipe: Recipe, data: Splits, conditions: Conditions) -> tuple[Blueprint, Classifier]:
    """A model that is ready to learn from the training images."""
    plan = source = seen = None
    if isinstance(recipe.net, EarlierRun):
        run = open_run(recipe.net.folder)
        plan, source, seen = run.record.blueprint(), run.model, run.model.seen
        while isinstance(source.net, Committee):  # an ensemble lends its first member
            plan, source = plan.members[0], cast(Classifier, source.net[0])
    blueprint = Blueprint.draw(recipe, data, plan)
    model = blueprint.initialise(data.train, conditions, source)
    model.seen = seen
    return blueprint, model.to(conditions.hardware.device)


def _probe(recipe: Recipe, data: Splits, conditions: Conditions, first_val: int) -> Learned:
    blueprint, model = prepare(recipe, data, conditions)
    images = data.pool if recipe.sample.use_val else data.train
    head = _fit_head(model, recipe, images, conditions.seed, len(data.train))
    is_fair = ~torch.isin(images.ids[head.rows], data.known_ids)
    logits, rows = head.logits[is_fair], head.rows[is_fair]
    labels = images.labels[rows]
    if not recipe.sample.use_val:
        unseen = _unseen_val(data)
        logits = torch.cat([logits, _probe_logits(model, data.val).cpu()[unseen]])
        labels, rows = torch.cat([labels, data.val.labels[unseen]]), unseen + first_val
    probabilities = _calibrate(model, recipe, logits, labels, images.class_counts())
    held_out = HeldOut(rows, probabilities[len(labels) - len(rows) :])
    notes = [f"The output layer reads {head.choice}."]
    if clock.seconds_left() < 0:
        notes.append("The budget cut its fitting short, so the recipe would fit it further.")
    counts, passes = images.class_counts(), len(data.train) + len(data.val)
    return Learned(
        model, blueprint, head.history, held_out, counts, passes, notes=tuple(notes), view=head.view
    )


def _train(recipe: Recipe, data: Splits, conditions: Conditions, first_val: int) -> Learned:
    assert recipe.training
    blueprint, model = prepare(recipe, data, conditions)
    if recipe.net.is_trained:
        _fit_head(model, recipe, data.train, conditions.seed, len(data.train))
    use_val = recipe.sample.use_val and not recipe.sample.folds
    trained = train(model, recipe.training, data, conditions, use_val=use_val)
    judge = copy_of(model) if trained.before_val else model
    if trained.before_val:
        judge.net.load_state_dict(trained.before_val)
    epochs = trained.history[-1]["epoch"]
    cut = "The budget cut training short, so the recipe would train for longer."
    return Learned(
        model,
        blueprint,
        trained.history,
        HeldOut(torch.empty(0), torch.empty(0)),
        (data.pool if trained.before_val else data.train).class_counts(),
        round(3 * epochs * len(data.train) * recipe.training.copies),
        notes=(cut,) * trained.cut_short,
        judges=(Judge(judge, _unseen_val(data) + first_val),),
    )


def _in_folds(recipe: Recipe, data: Splits, conditions: Conditions, first_val: int) -> Learned:
    """A model for each fold gives the held-out predictions, and one more learns from all."""
    pool, folds = data.pool, assign_folds(data.pool, recipe.sample.folds, conditions.seed)
    parts, judges = list[Learned](), list[Judge]()
    for fold in folds[folds >= 0].unique():
        split = replace(data, train=pool.take(folds != fold), val=pool.take(folds == fold))
        with clock.within(clock.seconds_left() / (recipe.sample.folds + 1.5 - len(parts))):
            parts.append(_train(recipe, split, conditions, 0))
        judges.append(Judge(parts[-1].model, (folds == fold).nonzero()[:, 0]))
    if not parts:
        raise InputError("folds needs a class with two or more different images.")
    whole = _train(recipe, replace(data, train=pool, val=pool.take(slice(0))), conditions, 0)
    history = mean_rows([part.history for part in parts])
    passes = sum(part.passes for part in (*parts, whole))
    return replace(whole, history=history, passes=passes, judges=tuple(judges))


def _unseen_val(data: Splits) -> Tensor:
    """The validation images that prove something: a given split may share groups with training."""
    is_seen = torch.isin(data.val.group_ids, data.train.group_ids)
    return (~is_seen & ~torch.isin(data.val.ids, data.known_ids)).nonzero()[:, 0]


def _fit_head(
    model: Classifier, recipe: Recipe, images: ImageSet, seed: int, first_val: int
) -> FittedHead:
    net = transferred_in(model)
    assert net
    assert isinstance(recipe.net, Source)
    left_out = held_out_parts(images, recipe.sample.folds, seed, first_val)
    return fit_head(net, recipe.net, features_of(model, net, images), images, left_out, seed)


@torch.no_grad()
def _probe_logits(model: Classifier, images: ImageSet) -> Tensor:
    net = transferred_in(model)
    assert net
    parts = features_of(model, net, images).split(1024)
    return torch.cat([net.classify(part.to(net.mean.device)) for part in parts])


def _log_mean(probabilities: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(probabilities)).mean(0).clamp_min(1e-30).log()


def _calibrate(
    model: Classifier, recipe: Recipe, logits: Tensor, labels: Tensor, counts: Tensor
) -> Tensor:
    """In place. Returns the calibrated probabilities."""
    found = calibrate(logits, labels, counts, recipe.sample.balance)
    model.eval().temperature.fill_(found.temperature)
    model.offsets.copy_(found.offsets)
    return found.probabilities(logits)

"""Making a comparison fair on any data: its size, length, learning rates and strengths.

Every choice rests on validation images, and on seeds that are not used again.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from statistics import fmean
from typing import cast

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.models.nets.custom import Custom
from convnetlab.studies.plan import Plan, VariantPlan
from convnetlab.studies.results import Sweep
from convnetlab.studies.runner import TrialRunner
from convnetlab.studies.trial import Job, Trial
from convnetlab.utils.pixels import resize

logger = logging.getLogger(__name__)

_LENGTH = frozenset({"steps", "epochs"})
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 24, 200, 800
_FITS_ITS_IMAGES = 0.95
_RATE_FACTOR, _MOST_RATE_CHANGES = 2, 4
_CLEARLY_LOWER = 0.97  # of the loss so far. Without a margin, luck would choose among equals.
_SEEDS_A_STRENGTH = 2


def scale_to_data(plan: Plan, data: Splits) -> Plan:
    """Set what follows from the number and size of the images. It trains nothing."""
    options, variants = plan.options, dict(plan.variants)
    for name, variant in variants.items():
        recipe = variant.recipe
        least = min(0.5, round(options.fewest_images / len(data.train), 2))
        if recipe.data.train_fraction < least and "train_fraction" not in variant.fixed:
            variants[name] = variants[name].change(train_fraction=least)
        is_large = data.format.side > options.largest_size > 0
        if is_large and not (
            recipe.data.size or recipe.net.is_trained or isinstance(recipe.net, Custom)
        ):
            variants[name] = variants[name].change(size=options.largest_size)
    plan = replace(plan, variants=variants)
    recipe = variants[plan.baseline].recipe
    if not (options.tune and recipe.training):
        return plan
    schedule, count = recipe.training.schedule, len(recipe.data.subset(data.train, 0))
    if recipe.net.is_trained or variants[plan.baseline].settings.keys() & _LENGTH:
        return _with_steps(plan, schedule.total_steps(count))
    steps = round(_EPOCHS * schedule.batches(count), -2)
    return _with_steps(plan, min(max(steps, _FEWEST_STEPS), _MOST_STEPS))


def shrink_once(data: Splits, plan: Plan) -> Splits:
    """Bring large images to the one small size of all variants, to spare each run from doing so."""
    [side, *others] = {recipe.data.size for recipe in plan.recipes()}
    is_worth_it = 0 < 2 * side <= min(data.format.size) and data.format.resize == "stretch"
    is_worth_it &= not any(recipe.data.keep_proportions for recipe in plan.recipes())
    if others or not is_worth_it or plan.options.attack:  # an attack's ε is for the full image
        return data

    def shrunk(images: ImageSet) -> ImageSet:
        parts = (resize(part, (side, side)) for part in chunks(images.images))
        small = images.like(collect(parts, len(images)), images.labels, images.names)
        return small.with_ids(ids=images.ids, group_ids=images.group_ids)

    image_format = data.format.model_copy(update={"height": side, "width": side})
    return replace(
        data,
        format=image_format,
        train=shrunk(data.train),
        val=shrunk(data.val),
        test=shrunk(data.test),
    )


class Tuner:
    """Chooses rates, the length and strengths by trial runs, and keeps the record."""

    def __init__(self, plan: Plan, runner: TrialRunner) -> None:
        self.plan, self.runner = plan, runner
        self.notes: list[str] = []
        self.sweeps: dict[str, Sweep] = {}

    def tune(self) -> Plan:
        if self.plan.options.tune:
            self._tune_rates()
            self._lengthen_until_it_fits()
        self._pick_strengths()
        return self.plan

    def _tune_rates(self) -> None:
        """Tune one rate for each kind of net and optimiser, on its first variant."""
        families: dict[tuple[object, ...], list[str]] = {}
        for name in dict.fromkeys([self.plan.baseline, *self.plan.variants]):
            recipe = (variant := self.plan.variants[name]).recipe
            if recipe.training and "lr" not in variant.fixed:
                net = recipe.model, recipe.net.is_trained, recipe.options.equal_mlp
                family = *net, type(recipe.training.optimiser)
                families.setdefault(family, []).append(name)
        for names in families.values():
            rate = self._climb(self.plan.variants[names[0]])
            self._update({name: self.plan.variants[name].change(lr=rate) for name in names})
            others = " and the variants like it" if len(names) > 1 else ""
            self._note(f"Validation chose a learning rate of {rate:g} for '{names[0]}'{others}.")

    def _climb(self, variant: VariantPlan) -> float:
        """Double or halve the rate for as long as that clearly lowers the validation loss."""
        rate = variant.recipe["lr"]
        for _ in range(_MOST_RATE_CHANGES):
            rates = [rate, rate / _RATE_FACTOR, rate * _RATE_FACTOR]
            losses = [_loss(trials) for trials in self._try([variant.change(lr=r) for r in rates])]
            if losses[0] < inf and not min(losses) < _CLEARLY_LOWER * losses[0]:
                break
            rate = rates[1] if losses[1] <= losses[2] else rates[2]
        return rate if min(losses) < inf else variant.recipe["lr"]

    def _lengthen_until_it_fits(self) -> None:
        """Double the steps while the baseline cannot even fit its training images."""
        baseline = self.plan.variants[self.plan.baseline]
        recipe = baseline.recipe
        if not recipe.training or recipe.net.is_trained or _is_length_given(self.plan, baseline):
            return
        steps = recipe.training.schedule.steps
        while steps < _MOST_STEPS:
            [[trial]] = self._try([self.plan.variants[self.plan.baseline]])
            if trial.has_failed or trial.facts["history"][-1]["train_accuracy"] >= _FITS_ITS_IMAGES:
                break
            self.plan = _with_steps(self.plan, steps := min(2 * steps, _MOST_STEPS))
        self._note(f"For this data, a run has {steps} steps.")

    def _pick_strengths(self) -> None:
        swept = {name: one for name, one in self.plan.variants.items() if one.swept}
        tried = [
            one.change(**{one.swept: value}) for one in swept.values() for value in one.strengths
        ]
        results = iter(self._try(tried, _SEEDS_A_STRENGTH))
        for name, variant in swept.items():
            trials = [next(results) for _ in variant.strengths]
            losses = [_loss(own) for own in trials]
            best = variant.strengths[losses.index(min(losses))]
            self._update({name: variant.change(**{variant.swept: best})})
            self.sweeps[name] = Sweep(
                setting=variant.swept,
                strengths=variant.strengths,
                accuracies=tuple(_mean(own, "accuracy") for own in trials),
                chosen=best,
            )

    def _try(self, variants: Sequence[VariantPlan], seeds: int = 1) -> list[list[Trial]]:
        jobs = [
            Job(variant.recipe, self.plan.tuning_seed(repeat), is_tuning=True)
            for variant in variants
            for repeat in range(seeds)
        ]
        trials = self.runner.run(jobs, "Tuning")
        return [trials[start : start + seeds] for start in range(0, len(trials), seeds)]

    def _update(self, variants: dict[str, VariantPlan]) -> None:
        self.plan = replace(self.plan, variants=self.plan.variants | variants)

    def _note(self, text: str) -> None:
        logger.info(text)
        self.notes.append(text)


def _is_length_given(plan: Plan, variant: VariantPlan) -> bool:
    """Say whether the base, the variant or the caller has set the steps or epochs."""
    return bool((variant.fixed | plan.options.base.keys()) & _LENGTH)


def _with_steps(plan: Plan, steps: int) -> Plan:
    """Give these steps to each variant that trains as the baseline does, and has no own length."""
    is_pretrained = plan.variants[plan.baseline].recipe.net.is_trained

    def is_open(variant: VariantPlan) -> bool:
        is_alike = variant.recipe.training and variant.recipe.net.is_trained == is_pretrained
        return bool(is_alike) and not _is_length_given(plan, variant)

    variants = {n: v.change(steps=steps) if is_open(v) else v for n, v in plan.variants.items()}
    return replace(plan, variants=variants)


def _mean(trials: Sequence[Trial], key: str) -> float | None:
    """Average a figure of tuning runs, unless one has failed or had no images to be scored on."""
    values = [trial.facts.get(key) for trial in trials]
    return None if None in values else fmean(cast(list[float], values))


def _loss(trials: Sequence[Trial]) -> float:
    return inf if (loss := _mean(trials, "loss")) is None else loss

"""The search's policy: one good guess, and then what its results suggest, while that gains.

It decides from held-out scores, counted work, the time left and the data's size. `ModelSearch`
does the fitting, so a policy can be replayed on recorded results.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import inf

from convnetlab.data.image_set import Splits
from convnetlab.data.splitting import assign_folds, stable_subset
from convnetlab.models.backbones.catalogue import BackboneInfo, backbones
from convnetlab.selection import candidates
from convnetlab.selection.candidates import Candidate, size_for
from convnetlab.selection.defaults import is_photo_sized
from convnetlab.selection.effort import QUICK, Effort
from convnetlab.selection.pool import recipe_of
from convnetlab.selection.proxy import (
    SMALLEST_FOR_PROBES,
    ProxyRun,
    pretraining_may_help,
    run_proxy,
)
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.selection.trials import Trials, lacks_weights, needs_download
from convnetlab.utils.settings import Table

# In pixels a side: of the images, and the most that a backbone is shown
_SMALL_SIDE, _MEDIUM_SIDE = 64, 128
_SMALLEST, _FINE_TUNING_SIZE, _QUICK_SIZE, _MODEST_SIZE, _MORE_PIXELS = 0, 140, 154, 160, 308

# What held-out results suggest
_GAIN = 0.5  # in standard errors
_TEXTURE_RATIO = 1.3  # of `last_layer_loss`, from which the classes are not the objects' kinds
_LEFT_WITH_ALL_IMAGES = 0.8  # of a first look's error: cautious, since the full run is long
_LEFT_WITH_ANOTHER_BACKBONE = 0.5  # of the error of the best probe so far, at the least
_NEARLY_PERFECT = 0.015
_PROXY_TIE_RATIO = 1.2  # times the cheap probe's error, below which a net is the quick guess

# Numbers of images
_FIRST_LOOK, _WORTH_A_FIRST_LOOK = 1000, 1.5  # the set must be so many times larger
_LEAST_TO_TRAIN, _MANY_TO_FINE_TUNE = 100, 1000
_LEAST_VAL, _FOLDS = 40, 3


class Policy:
    """The decisions of one automatic search. `settings` go to each probe, and `balance` to all."""

    def __init__(
        self, search: ModelSearch, effort: Effort, balance: float, **settings: object
    ) -> None:
        self.search, self.data, self.effort = search, search.data, effort
        self.balance, self.probe_settings = balance, settings
        self.trials = Trials(search, tries_tta=effort is not QUICK)
        self.pool = self.trials.pool

    def best(self) -> Scored:
        """Find the best model that the effort and the deadline allow."""
        is_quick = self.effort is QUICK
        starts_with_probe = self._favours_probes() if is_quick else is_photo_sized(self.data)
        first = self._fit_first_probe() if starts_with_probe else None
        if first is None:
            self.trials.fit(first := self._from_scratch())
        if not is_quick:
            self._allow_work_after(first)
            self._try_other_family()
            self._try_other_backbones()
            self._try_training()
        return self.trials.winner()

    def best_judge(self, *, full_size: bool) -> Scored | None:
        """Find a model that is cross-validated, so that it gives an opinion of every label.

        Without `full_size`, the first backbone is shown the images at its smallest size.
        """
        if self._favours_probes():
            first = self._probe(backbones("first")[0], inf if full_size else _SMALLEST)
            self.trials.fit(first)
            self._allow_work_after(first)
            self._try_other_backbones()
        if self.pool.best:
            return self.pool.best
        flip = bool(self._proxy and self._proxy.has_mirror_images)
        net = self.search.attempt(candidates.short_run(self.data, flip=flip, folds=_FOLDS))
        return net if isinstance(net, Scored) else None

    # The steps

    def _favours_probes(self) -> bool:
        """Guess the better family without trying both. On small images, two short trials do."""
        if is_photo_sized(self.data):
            return True
        if not (pretraining_may_help(self.data, self._proxy) and self.trials.has_time):
            return False
        cheap = backbones("cheap")[0]
        candidate = candidates.probe(
            cheap, cheap.sizes[0], self.data, head="softmax", balance=self.balance
        )
        if isinstance(probe := self.trials.attempt(candidate, self._subset), Failure):
            return False
        return not (self._proxy and self._proxy.error < _PROXY_TIE_RATIO * probe.error)

    def _fit_first_probe(self) -> Candidate | None:
        """Fit the usual winner or, if it fails, the next best thing. Return what was fitted."""
        failures = []
        for candidate, data in dict.fromkeys(self._first_probes()):
            if candidate.recipe.model == backbones("first")[0].model and not self.trials.has_time:
                continue
            if isinstance(probe := self.trials.attempt(candidate, data), Failure):
                failures.append(probe)
                continue
            if data is not self.data:
                self.search.log.note(
                    f"The budget let {probe.name} learn from only {len(data.pool):,} images. "
                    "Its recipe would learn from all."
                )
                probe.data = self.data
            self.pool.add(probe)
            return candidate
        if is_photo_sized(self.data) and all(map(lacks_weights, failures)):
            raise failures[0].error  # a net from scratch would be far worse
        return None

    def _allow_work_after(self, first: Candidate) -> None:
        error = self.pool.best.error_bound if self.pool.best else 1
        self.trials.work_left = self.effort.allowance(
            first.work, error, self.search.context.hardware
        )

    def _try_other_family(self) -> None:
        """On small images either family may win by far, so each gets a trial at full length."""
        best, trials = self.pool.best, self.trials
        if best and self.pool.probes:
            has_errors = best.error_bound > _NEARLY_PERFECT
            if has_errors and self._suits_a_net_from_scratch and self._has_enough_to_train:
                trials.fit(self._from_scratch())
            return
        is_small = self.data.format.side >= SMALLEST_FOR_PROBES and not is_photo_sized(self.data)
        if self._is_done or not (is_small and trials.has_time):
            return
        probe = self._probe(backbones("first")[0])
        if best and probe.work > trials.work_left and self._subset is not self.data:
            look = trials.attempt(probe, self._subset)
            if isinstance(look, Failure) or _LEFT_WITH_ALL_IMAGES * look.error > best.error:
                return
        trials.fit(probe)

    def _try_other_backbones(self) -> None:
        """Add backbones, the likeliest first, until too many in a row have added nothing."""
        idle = 0
        for candidate in self._further_probes() if self.pool.probes else ():
            if idle >= self.effort.patience or self._probes_are_outclassed or self._is_done:
                return
            before, is_new = (
                self.pool.best,
                candidate.recipe not in map(recipe_of, self.pool.probes),
            )
            if is_new and self.trials.spend_on(candidate):
                assert self.pool.best
                idle = 0 if before and self.pool.best.lead_over(before) > _GAIN else idle + 1

    def _try_training(self) -> None:
        """Fine-tune, and then train from scratch on large images too, if the effort allows."""
        for trainer in self._trainers() if self.pool.probes and self._has_enough_to_train else ():
            # The symmetries take a trial of their own, so the cost is checked first.
            if not self._is_done and self.trials.admit(plain := trainer(**self._net_settings)):
                symmetries = self._symmetries(rotates=plain.recipe.net.is_trained)
                self.trials.spend_on(trainer(**self._net_settings, **symmetries))

    # The candidates

    def _probe(self, backbone: BackboneInfo, largest: float = inf) -> Candidate:
        return self._probe_at(backbone, size_for(backbone, self.data, largest))

    def _affordable_probe(self, backbone: BackboneInfo) -> Candidate:
        full = self._probe(backbone)
        return full if full.work <= self.trials.work_left else self._probe(backbone, _MODEST_SIZE)

    def _probe_at(self, backbone: BackboneInfo, size: int) -> Candidate:
        return candidates.probe(
            backbone, size, self.data, balance=self.balance, **self.probe_settings
        )

    def _first_probes(self) -> Iterator[tuple[Candidate, Splits]]:
        """List the first guess, and what stands in for it without time or without its weights."""
        first, cheap = backbones("first")[0], backbones("cheap")[0]
        yield self._probe(first, _QUICK_SIZE if self.effort is QUICK else inf), self.data
        for data in (self.data, self._subset):
            yield self._probe(first, _SMALLEST), data
            yield self._probe(cheap), data
        for backbone in (*backbones("texture"), *backbones("tunable"), *backbones("objects")):
            if not needs_download(candidate := self._probe(backbone)):
                yield candidate, self.data

    def _further_probes(self) -> Iterator[Candidate]:
        is_thorough = self.effort.is_thorough
        if self._differs_in_texture:
            for backbone in (*backbones("texture"), *backbones("objects")):
                yield (
                    self._affordable_probe(backbone)
                    if is_thorough
                    else self._probe(backbone, _MODEST_SIZE)
                )
        else:
            yield from map(self._affordable_probe, (*backbones("objects"), *backbones("texture")))
        if is_thorough:
            yield from map(self._affordable_probe, backbones("large"))
            if self.data.format.side >= _MORE_PIXELS:
                yield self._probe_at(backbones("first")[0], _MORE_PIXELS)

    def _trainers(self) -> Iterator[Callable[..., Candidate]]:
        """List the nets to train after the probes, each as a function of its further settings."""
        data, is_thorough = self.data, self.effort.is_thorough
        tuned = []
        if is_thorough:
            tuned = [*backbones("tunable"), *backbones("first")]
        elif self._differs_in_texture and len(data.pool) >= _MANY_TO_FINE_TUNE:
            tuned = backbones("tunable")
        for backbone in tuned:
            yield partial(
                candidates.fine_tuned, backbone, size_for(backbone, data, _FINE_TUNING_SIZE), data
            )
        if is_thorough and self._differs_in_texture and not self._suits_a_net_from_scratch:
            yield partial(candidates.from_scratch, data)

    def _from_scratch(self) -> Candidate:
        return candidates.from_scratch(
            self.data, **self._net_settings, **self._symmetries(rotates=False)
        )

    @property
    def _net_settings(self) -> Table:
        """Give a net folds if it has rivals, and too few validation images to be judged on."""
        has_rivals = self.effort is not QUICK and self.data.format.side >= SMALLEST_FOR_PROBES
        needs_folds = has_rivals and len(self.data.val) < _LEAST_VAL and self._can_hold_out
        return {"balance": self.balance, "folds": _FOLDS if needs_folds else 0}

    def _symmetries(self, *, rotates: bool) -> Table:
        proxy = self._proxy
        settings: Table = {"flip": bool(proxy and proxy.has_mirror_images)}
        if proxy and proxy.has_no_up:
            settings |= {"flip_vertical": True} | ({"rotate": 180} if rotates else {})
        return settings

    @cached_property
    def _proxy(self) -> ProxyRun | None:
        """The trial of symmetries, run when first needed. The tiny net suits only small images."""
        uses_probe = self.pool.probes and self.data.format.side > _SMALL_SIDE
        return run_proxy(self.search, recipe_of(self.pool.probes[0]) if uses_probe else None)

    @cached_property
    def _subset(self) -> Splits:
        """The images for a first look, or all if there are not many more."""
        pool = self.data.pool
        rows = stable_subset(pool, _FIRST_LOOK)
        if len(pool) < _WORTH_A_FIRST_LOOK * len(rows):
            return self.data
        return replace(self.data, train=pool.take(rows), val=pool.take(slice(0)))

    # The evidence

    @property
    def _is_done(self) -> bool:
        """Whether too few errors are left, or too few images held out, to learn any more."""
        if not (best := self.pool.best):
            return False
        # A probe may have been judged on more images than an ensemble that has a net in it.
        bound = min(one.error_bound for one in (best, *self.pool.probes))
        return not len(best.held_out) or bound < self.effort.few_errors

    @property
    def _probes_are_outclassed(self) -> bool:
        best_case = _LEFT_WITH_ANOTHER_BACKBONE * min(probe.error for probe in self.pool.probes)
        # Two more mistakes, since a net may have been judged on few images.
        return any(
            net.error + 2 / len(net.held_out) < best_case
            for net in self.pool.nets
            if len(net.held_out)
        )

    @property
    def _differs_in_texture(self) -> bool:
        """Whether the first probe leans on patches and early layers, not on kinds of object."""
        return self.pool.probes[0].result.last_layer_loss > _TEXTURE_RATIO

    @property
    def _suits_a_net_from_scratch(self) -> bool:
        side = self.data.format.side
        return side <= _SMALL_SIDE or (side <= _MEDIUM_SIDE and self._differs_in_texture)

    @property
    def _has_enough_to_train(self) -> bool:
        return len(self.data.pool) >= _LEAST_TO_TRAIN

    @property
    def _can_hold_out(self) -> bool:
        return bool((assign_folds(self.data.pool, _FOLDS, self.search.context.seed) >= 0).any())

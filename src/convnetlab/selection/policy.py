"""The search's policy: one good guess, and then what its results suggest, while that gains.

It decides from held-out scores, counted work, the time left and the data's size. `ModelSearch`
does the fitting, so a policy can be replayed on recorded results.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import inf

from convnetlab.data.image_set import Splits
from convnetlab.data.splitting import assign_folds, stable_subset
from convnetlab.models.backbones.base import Backbone
from convnetlab.models.backbones.catalogue import BackboneInfo, backbones
from convnetlab.selection import candidates
from convnetlab.selection.candidates import Candidate, size_for
from convnetlab.selection.defaults import is_photo_sized
from convnetlab.selection.effort import QUICK, Effort
from convnetlab.selection.pool import Pool, recipe_of
from convnetlab.selection.proxy import (
    SMALLEST_FOR_PROBES,
    ProxyRun,
    pretraining_may_help,
    run_proxy,
)
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.selection.search import CANDIDATE_FAILURES, ModelSearch
from convnetlab.training.regularisers.geometry import Flip, Translate
from convnetlab.utils.errors import UnavailableError, some
from convnetlab.utils.settings import Table
from convnetlab.utils.stats import wilson_interval

logger = logging.getLogger(__name__)

# In pixels a side
_SMALL_SIDE, _MEDIUM_SIDE = 64, 128
_QUICK_SIZE, _FINE_TUNING_SIZE, _TEXTURE_SIZE, _MORE_PIXELS = 154, 140, 160, 308

# What held-out results suggest
_GAIN = 0.5  # in standard errors
_TEXTURE_RATIO = 1.3  # of `last_layer_loss`, from which the classes are not the objects' kinds
_BEST_CASE = 0.6  # of a probe's error: what is left with more images, or with another backbone
_PROXY_TIE_RATIO = 1.2  # times the cheap probe's error, below which a net is the quick guess

# Numbers of images
_SUBSET_SIZE = _MANY_TO_FINE_TUNE = 1000
_LEAST_TO_TRAIN, _LEAST_VAL, _FOLDS = 100, 40, 3
_SHORT_IMAGES_SEEN, _SHORT_EPOCHS, _SHORT_BATCH_SIZE = 40_000, 15, 128

_SECONDS_FOR_A_PROBE = 11  # with less, a try that fails would leave no time for another


class Policy:
    """The decisions of one automatic search."""

    def __init__(self, search: ModelSearch, effort: Effort, balance: float) -> None:
        self.search, self.data, self.effort = search, search.data, effort
        self.settings: Table = {"balance": balance}
        self.pool = Pool(search)
        self.work_left, self.is_offline = inf, False
        self.too_costly: list[str] = []

    def best(self) -> Scored:
        """Find the best model that the effort and the deadline allow."""
        starts_with_probe = (
            self._favours_probes() if self.effort is QUICK else is_photo_sized(self.data)
        )
        first = self._first_probe() if starts_with_probe else None
        first = first or self._from_scratch()
        if not self.pool.best:
            self._fit(first)
        self.work_left = self.effort.allowance(first.work, self.search.context.hardware)
        if self.effort is not QUICK:
            self._try_other_family()
            self._try_other_backbones()
            self._try_training()
        return self._winner()

    def best_judge(self, *, full_size: bool) -> Scored | None:
        """Find a model that is cross-validated, so that it gives an opinion of every label.

        Without `full_size`, a backbone is shown the images at its smallest size.
        """
        if self._favours_probes():
            self.settings |= {"folds": 5} | ({} if full_size else {"head": "softmax"})
            backbone = backbones("first")[0]
            first = self._probe(backbone, inf if full_size else 0)
            self._fit(first)
            self.work_left = self.effort.allowance(first.work, self.search.context.hardware)
            self._try_other_backbones()
        if not self.pool.best:
            usual = candidates.from_scratch(self.data).recipe
            affordable = max(2, _SHORT_IMAGES_SEEN // len(self.data.train))
            short = {
                "epochs": min(usual["epochs"], _SHORT_EPOCHS, affordable),
                "batch_size": min(usual["batch_size"], _SHORT_BATCH_SIZE),
                "flip": bool(self._proxy and self._proxy.has_mirror_images),
            }
            net = self.search.attempt(candidates.from_scratch(self.data, folds=_FOLDS, **short))
            return net if isinstance(net, Scored) else None
        return self.pool.best

    # The steps

    def _favours_probes(self) -> bool:
        """Guess the better family without trying both. On small images, two short trials do."""
        if is_photo_sized(self.data):
            return True
        if not (pretraining_may_help(self.data, self._proxy) and self._has_time):
            return False
        subset, cheap = self._subset, backbones("cheap")[0]
        candidate = candidates.probe(cheap, cheap.sizes[0], subset, head="softmax", **self.settings)
        probe = self._attempt(candidate, subset)
        if isinstance(probe, Failure):
            return False
        return not (self._proxy and self._proxy.error < _PROXY_TIE_RATIO * probe.error)

    def _first_probe(self) -> Candidate | None:
        """Fit the usual winner or, if it fails, the next best thing. Return what was fitted."""
        first, cheap = backbones("first")[0], backbones("cheap")[0]
        usual = self._probe(first, _QUICK_SIZE if self.effort is QUICK else inf)
        ways = [(usual, self.data), (self._probe(first, 0), self.data)]
        ways += [(self._probe(cheap), self.data)]
        ways += [(self._probe(one, 0, self._subset), self._subset) for one in (first, cheap)]
        ways += [(self._probe(one), self.data) for one in self._other_backbones_at_hand()]
        errors = []
        for candidate, data in dict.fromkeys(ways):
            if candidate.recipe.model == first.model and not self._has_time:
                continue
            if isinstance(outcome := self._attempt(candidate, data), Scored):
                self._add_first(outcome)
                return candidate
            errors.append(outcome.error)
        if is_photo_sized(self.data) and all(isinstance(e, UnavailableError) for e in errors):
            raise errors[0]  # a net from scratch would be far worse
        return None

    def _add_first(self, probe: Scored) -> None:
        if probe.data is not self.data:
            self.search.log.note(
                f"The budget let {probe.name} learn from only {len(probe.data.pool):,} images. "
                "Its recipe would learn from all."
            )
            probe.data = self.data
        self.pool.add(probe)

    def _try_other_family(self) -> None:
        """On small images either family may win by far, so each gets a trial at full length."""
        if self.pool.probes:
            if self._suits_a_net_from_scratch and self._has_enough_to_train:
                self._fit(self._from_scratch())
            return
        is_small = self.data.format.side >= SMALLEST_FOR_PROBES and not is_photo_sized(self.data)
        if self._is_done or not (is_small and self._has_time):
            return
        backbone = backbones("first")[0]
        whole = self._probe(backbone)
        if whole.work > self.work_left and self._subset is not self.data and self.pool.best:
            look = self._attempt(self._probe(backbone, data=self._subset), self._subset)
            if isinstance(look, Failure) or _BEST_CASE * look.error > self.pool.best.error:
                return
        self._fit(whole)

    def _try_other_backbones(self) -> None:
        """Add backbones, the likeliest first, until too many in a row have added nothing."""
        idle = 0
        for candidate in self._further_probes() if self.pool.probes else ():
            if any(candidate.recipe == recipe_of(probe) for probe in self.pool.probes):
                continue  # it stood in for the first guess
            nets_error = min((net.error for net in self.pool.nets), default=inf)
            is_outclassed = _BEST_CASE**2 * min(p.error for p in self.pool.probes) > nets_error
            if idle >= self.effort.patience or is_outclassed or self._is_done:
                return
            if (gain := self._fit_if_affordable(candidate)) is not None:
                idle = 0 if gain > _GAIN else idle + 1

    def _try_training(self) -> None:
        """Fine-tune, and then train from scratch on large images too, if the effort allows."""
        if not (self.pool.probes and self._has_enough_to_train):
            return
        is_thorough, data = self.effort.is_thorough, self.data
        is_promising = self._differs_in_texture and len(data.pool) >= _MANY_TO_FINE_TUNE
        tunable = backbones("tunable") + backbones("first") * is_thorough
        trainers: list[Callable[..., Candidate]] = [
            partial(candidates.fine_tuned, one, size_for(one, data, _FINE_TUNING_SIZE), data)
            for one in tunable
            if is_thorough or is_promising
        ]
        if is_thorough and self._differs_in_texture and not self._suits_a_net_from_scratch:
            trainers.append(partial(candidates.from_scratch, data))
        for trainer in trainers:
            # The symmetries take a trial of their own, so the cost is checked first.
            if not self._is_done and self._can_afford(plain := trainer(**self._net_settings)):
                symmetries = self._symmetries(rotates=plain.recipe.net.is_trained)
                self._fit_if_affordable(trainer(**self._net_settings, **symmetries))

    def _winner(self) -> Scored:
        log = self.search.log
        if not self.pool.best:
            raise next(one for one in reversed(log.outcomes) if isinstance(one, Failure)).error
        if not len(self.pool.best.held_out):
            log.note("With too few images to compare models, the usual best is used.")
        if self.too_costly:
            log.note(f"This effort left no room for {some(self.too_costly)}.")
        self.pool.choose()  # time has passed
        log.note(f"Chosen: {self.pool.best.name}.")
        return self.pool.best

    # The candidates

    def _probe(
        self, backbone: BackboneInfo, largest: float = inf, data: Splits | None = None
    ) -> Candidate:
        size = size_for(backbone, self.data, largest)
        return candidates.probe(backbone, size, data or self.data, **self.settings)

    def _further_probes(self) -> Iterator[Candidate]:
        first, is_thorough = self.pool.probes[0], self.effort.is_thorough
        if self._differs_in_texture:
            largest = inf if is_thorough else _TEXTURE_SIZE
            others = [*backbones("texture"), *backbones("objects")]
            yield from (self._probe(backbone, largest) for backbone in others)
        else:
            yield from map(self._probe, [*backbones("objects"), *backbones("texture")])
        if is_thorough:
            yield from map(self._probe, backbones("large"))
            if self.data.format.side >= _MORE_PIXELS and recipe_of(first)["head"] == "patches":
                yield candidates.probe(
                    backbones("first")[0], _MORE_PIXELS, self.data, **self.settings
                )

    def _other_backbones_at_hand(self) -> Iterator[BackboneInfo]:
        others = [*backbones("texture"), *backbones("tunable"), *backbones("objects")]
        return (one for one in others if not _needs_download(self._probe(one)))

    def _from_scratch(self) -> Candidate:
        settings = self._net_settings | self._symmetries(rotates=False)
        return candidates.from_scratch(self.data, **settings)

    @property
    def _net_settings(self) -> Table:
        """Give a net folds if it has rivals, and too few validation images to be judged on."""
        has_rivals = self.effort is not QUICK and self.data.format.side >= SMALLEST_FOR_PROBES
        needs_folds = has_rivals and len(self.data.val) < _LEAST_VAL and self._can_hold_out
        return self.settings | {"folds": _FOLDS if needs_folds else 0}

    def _symmetries(self, *, rotates: bool) -> Table:
        proxy = self._proxy
        settings: Table = {"flip": bool(proxy and proxy.has_mirror_images)}
        if proxy and proxy.has_no_up:
            settings |= {"flip_vertical": True} | ({"rotate": 180} if rotates else {})
        return settings

    @cached_property
    def _proxy(self) -> ProxyRun | None:
        """The trial of symmetries. The tiny net would learn too little from large images."""
        uses_probe = self.pool.probes and self.data.format.side > _SMALL_SIDE
        return run_proxy(self.search, recipe_of(self.pool.probes[0]) if uses_probe else None)

    @cached_property
    def _subset(self) -> Splits:
        """About a thousand of the images, for a first look, or all if there are not many more."""
        pool = self.data.pool
        rows = stable_subset(pool, _SUBSET_SIZE)
        if len(pool) < 1.5 * len(rows):
            return self.data
        return replace(self.data, train=pool.take(rows), val=pool.take(slice(0)))

    # The evidence

    @property
    def _is_done(self) -> bool:
        """Whether too few errors are left, or too few images held out, to learn any more."""
        if not self.pool.best:
            return False
        count, error = len(self.pool.best.held_out), self.pool.best.error
        return not count or wilson_interval(error * count, count)[1] < self.effort.few_errors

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

    @property
    def _has_time(self) -> bool:
        return self.search.seconds_left() > _SECONDS_FOR_A_PROBE

    # Fitting

    def _can_afford(self, candidate: Candidate) -> bool:
        if candidate.work > self.work_left:
            self.too_costly.append(candidate.name)
        return candidate.work <= self.work_left and self._has_time

    def _fit_if_affordable(self, candidate: Candidate) -> float | None:
        if not self._can_afford(candidate):
            return None
        if (gain := self._fit(candidate)) is not None:
            self.work_left -= candidate.work
        return gain

    def _fit(self, candidate: Candidate) -> float | None:
        """Fit a candidate into the pool. Return the gain in standard errors, or None."""
        if isinstance(outcome := self._attempt(candidate), Failure):
            return None
        if candidate.recipe.training and self.effort is not QUICK:
            outcome = self._with_tta_if_better(outcome)
        return self.pool.add(outcome)

    def _attempt(self, candidate: Candidate, data: Splits | None = None) -> Scored | Failure:
        """Try a candidate, unless its download has no hope or could overrun a budget."""
        is_timed = self.search.context.deadline.is_set and self.pool.best
        if (self.is_offline or is_timed) and _needs_download(candidate):
            why = "The hub cannot be reached" if self.is_offline else "A budget allows no download"
            return self.search.pass_over(
                candidate.name, UnavailableError(f"{why}, and its weights are not at hand.")
            )
        outcome = self.search.attempt(candidate, data)
        if isinstance(outcome, Failure) and isinstance(outcome.error, UnavailableError):
            if not self.is_offline:
                logger.warning(
                    f"Without pretrained weights for {candidate.name}, less is left to try."
                )
                self.search.log.notes.append("Some pretrained weights could not be downloaded.")
            self.is_offline = True
        return outcome

    def _with_tta_if_better(self, net: Scored) -> Scored:
        """Add test-time augmentation only if it clearly wins, since it slows predictions a lot."""
        search, recipe, rival = self.search, recipe_of(net), self.pool.best
        has_views = recipe.regulariser(Flip).flip or recipe.regulariser(Translate).active
        seconds = 10 * net.seconds_per_image * (len(net.held_out) + len(self.data.test))
        is_late = seconds > search.seconds_left() - search.seconds_to_finish(rival or net)
        is_hopeless = rival and _BEST_CASE * net.error > rival.error
        if not has_views or is_late or is_hopeless or recipe.net.is_trained:
            return net
        try:
            averaged = search.with_tta(net)
        except CANDIDATE_FAILURES:
            return net
        is_better = averaged.lead_over(net) > 2 and averaged.error < net.error - 0.005
        return averaged if is_better else net


def _needs_download(candidate: Candidate) -> bool:
    return isinstance(candidate.recipe.net, Backbone) and candidate.recipe.net.needs_download()

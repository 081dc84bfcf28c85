"""The search's policy: cheap candidates first, and costly ones only if they are likely to win.

It decides from held-out scores, the time left and the data's size. `ModelSearch` does the fitting.
"""

import logging

from convnetlab.models.backbones.catalogue import backbones
from convnetlab.selection import candidates
from convnetlab.selection.candidates import Candidate
from convnetlab.selection.defaults import default_balance, is_photo_sized, recipe_for_data
from convnetlab.selection.probes import LARGE_SIDE, ProbeSearch
from convnetlab.selection.proxy import ProxyRun, pretraining_may_help, run_proxy
from convnetlab.selection.request import Request
from convnetlab.selection.scoring import Failure, Scored
from convnetlab.selection.search import CANDIDATE_FAILURES, ModelSearch
from convnetlab.tasks.predictions import on_shared_images
from convnetlab.training.recipe import Recipe
from convnetlab.training.regularisers.geometry import Flip, Translate
from convnetlab.utils.errors import UnavailableError

logger = logging.getLogger(__name__)

_PROXY_TIE_RATIO = 1.2  # times the cheap probe's error, below which a net from scratch comes first
_PROXY_MAX_RATIO = 2  # times the best probe's error: a full run has 1/2 to 1/4 of a proxy's
_PROBE_MAX_RATIO = 1.7  # times a trained net's error: more images and pixels may make up for that
_HIGH_ERROR = 0.3
_SECONDS_FOR_BOTH = 30  # with less, a probe only takes time from a net that is known to learn
_SECONDS_FOR_A_PROBE = 11  # with less, a try that fails would leave no time for another
_MOST_IMAGES_FOR_FOLDS, _FOLDS = 1000, 3
_LEAST_VAL_FOR_FINE_TUNING = 50
_LARGEST_FROM_SCRATCH = 96
_QUICK_IMAGES_SEEN, _QUICK_EPOCHS, _QUICK_BATCH_SIZE = 40_000, 15, 128


def select_model(request: Request, search: ModelSearch) -> Scored:
    """Fit the model that a request describes or, if it leaves that open, the best one."""
    data, given = search.data, dict(request.settings)
    if request.is_ensemble:
        recipes = request.recipes()
        members = [_run_as_given(r, search, recipes[:n].count(r)) for n, r in enumerate(recipes)]
        return search.ensemble(members)
    if not request.names_a_model:
        if given.keys() <= {"model", "balance"}:
            return _Policy(search, given.get("balance", default_balance(data))).best()
        given["model"] = backbones("strong")[0].model if is_photo_sized(data) else "fastnet"
        search.log.note(
            f"With settings given, no models are compared. Images of {data.format.height}×"
            f"{data.format.width} pixels get {given['model']}."
        )
    if given["model"] == "fastnet" and "flip" not in given:
        proxy = run_proxy(search)
        given["flip"] = bool(proxy and proxy.use_flips)
    return _run_as_given(recipe_for_data(given, data), search)


def select_quickly(search: ModelSearch, *, full_size: bool) -> Scored | Failure:
    """Fit only the search's first guess, cross-validated so that every image is held out once.

    Without `full_size`, photos are shown to a backbone at its smallest size.
    """
    return _Policy(search, default_balance(search.data)).first_guess(full_size=full_size)


def _run_as_given(recipe: Recipe, search: ModelSearch, seed_offset: int = 0) -> Scored:
    logger.info(f"Fitting {recipe.model} on {search.context.hardware}")
    return search.run(Candidate(recipe.model, recipe, seed_offset))


class _Policy:
    """The decisions of one automatic search, and the candidates that it has fitted so far."""

    def __init__(self, search: ModelSearch, balance: float) -> None:
        self.search, self.data, self.balance = search, search.data, balance
        self.probes = ProbeSearch(search, balance)
        self.proxy: ProxyRun | None = None
        self.trained: list[Scored] = []
        self.tried_from_scratch = False

    def best(self) -> Scored:
        favours_probes = self._screen()
        if is_photo_sized(self.data):
            self._explore_photos()
        else:
            self._explore_small_images(favours_probes=favours_probes)
        return self._choose_winner()

    def first_guess(self, *, full_size: bool) -> Scored | Failure:
        if self._screen():
            backbone = backbones("strong")[0]
            size = backbone.sizes[0]
            if full_size and is_photo_sized(self.data):
                size = min(Recipe(model=backbone.model).net.natural_size(self.data.format.size))
            probe = self.search.attempt(candidates.probe(backbone, size, folds=5))
            if isinstance(probe, Scored):
                return probe
        usual = candidates.from_scratch(self.data).recipe
        affordable = max(2, _QUICK_IMAGES_SEEN // len(self.data.train))
        short = {
            "epochs": min(usual["epochs"], _QUICK_EPOCHS, affordable),
            "batch_size": min(usual["batch_size"], _QUICK_BATCH_SIZE),
        }
        candidate = candidates.from_scratch(self.data, flip=self._use_flips, folds=_FOLDS, **short)
        return self.search.attempt(candidate)

    @property
    def _use_flips(self) -> bool:
        return bool(self.proxy and self.proxy.use_flips)

    def _screen(self) -> bool:
        """Say whether to start with probes. For small images, two cheap trials decide."""
        if is_photo_sized(self.data):
            return True
        proxy = self.proxy = run_proxy(self.search)
        is_learning = proxy and proxy.error < _HIGH_ERROR
        if not pretraining_may_help(self.data, proxy):
            self.search.log.note(
                "The images are too small or too easy for a pretrained net to help."
            )
        elif self.search.seconds_left() > (
            _SECONDS_FOR_BOTH if is_learning else _SECONDS_FOR_A_PROBE
        ):
            outcomes = [self.probes.attempt(cheap, cheap.sizes[0]) for cheap in backbones("cheap")]
            if all(map(_lacks_weights, outcomes)):
                logger.warning("Without pretrained weights, only training from scratch is left.")
        best = self.probes.best
        return best is not None and not (proxy and proxy.error < _PROXY_TIE_RATIO * best.error)

    def _explore_photos(self) -> None:
        probes, note = self.probes, self.search.log.note
        for backbone in backbones("strong"):
            if self.search.seconds_left() > _SECONDS_FOR_A_PROBE:
                outcome = probes.attempt(backbone, backbone.sizes[0])
                if isinstance(outcome, Scored):
                    probes.try_larger_sizes(backbone, outcome)
                elif _lacks_weights(outcome) and not probes.best:
                    raise outcome.error  # a net from scratch would be far worse
        for backbone in backbones("cheap") if probes.has_headroom else ():
            probes.attempt(backbone, backbone.sizes[-1 if probes.best else 0], lead=1)
        probes.try_other_heads()

        if not probes.best:
            self._train_from_scratch()
        elif not len(probes.best.held_out):
            note("With too few images to compare models, the usual best is used.")
        elif not probes.has_headroom:
            note("Frozen features leave too few errors for training to pay.")
        elif not probes.is_out_of_domain:
            note("Nothing suggests that training would beat frozen features.")
        else:
            note("The classes differ in ways that pretraining did not teach.")
            self._explore_out_of_domain()

    def _explore_out_of_domain(self) -> None:
        probes, is_large = self.probes, self.data.format.side >= LARGE_SIDE
        for backbone in backbones("texture"):
            probes.attempt(backbone, backbone.sizes[-1 if is_large else 0], lead=1)
        assert probes.best
        self.proxy = run_proxy(self.search, fine=True)
        if self.proxy and self.proxy.error < _PROXY_MAX_RATIO * probes.best.error:
            self._train_from_scratch()
        start = probes.by_backbone.get(backbones("strong")[0])
        is_beaten = any(net.error < probes.best.error for net in self.trained)
        if start and not is_beaten and len(self.data.val) >= _LEAST_VAL_FOR_FINE_TUNING:
            settings = {"flip": self._use_flips, "balance": self.balance}
            self._train(candidates.fine_tuned(start.backbone, start.size, **settings))

    def _explore_small_images(self, *, favours_probes: bool) -> None:
        probes = self.probes
        if not favours_probes:
            self._train_from_scratch()
        if not (probes.best and self._is_competitive(probes.best)):
            return
        for backbone in backbones("strong"):
            if probes.attempt(backbone, backbone.sizes[0]) is probes.best:
                probes.try_larger_sizes(backbone, probes.best)
        probes.try_other_heads()
        if probes.is_out_of_domain or probes.best.error > _HIGH_ERROR:
            for backbone in backbones("texture"):
                probes.attempt(backbone, backbone.sizes[0])
        is_promising = not self.proxy or self.proxy.error < _PROXY_MAX_RATIO * probes.best.error
        if not self.trained and probes.has_headroom and is_promising:
            self._train_from_scratch()

    def _choose_winner(self) -> Scored:
        """Take the best finalist, or its ensemble with one other candidate if that is better."""
        search, finalists = self.search, self._finalists()
        best = next(filter(search.can_finish, finalists), finalists[-1])
        for finalist in filter(search.can_finish, finalists):
            best = finalist if finalist.lead_over(best) > 0 else best

        probes = (probe.scored for probe in self.probes.by_backbone.values())
        partners = dict.fromkeys([*finalists, *(p for p in probes if p.data is self.data)])
        pairs = [
            search.ensemble([best, partner])
            for partner in partners
            if partner is not best and partner.error < _PROBE_MAX_RATIO * best.error
        ]
        pair = max(filter(search.can_finish, pairs), key=lambda p: p.lead_over(best), default=None)
        if pair and pair.lead_over(best) > 1:
            alone, _ = on_shared_images([best.held_out, pair.held_out])
            best = pair if pair.error <= best.error_of(alone) else best
        search.log.note(f"Chosen: {best.name}.")
        return best

    def _finalists(self) -> list[Scored]:
        finalists = [self._with_tta_if_better(net) for net in self.trained]
        if self.probes.best and self._is_competitive(self.probes.best):
            finalists.insert(0, self.probes.refit_best())
        if not finalists and not self.tried_from_scratch:
            self._train_from_scratch()
            finalists = self.trained
        if not finalists:
            failures = (
                one for one in reversed(self.search.log.outcomes) if isinstance(one, Failure)
            )
            raise next(failures).error
        return finalists

    def _is_competitive(self, probe: Scored) -> bool:
        """Say whether a probe's error is close enough to the trained nets' that it may yet win."""
        return all(probe.error < _PROBE_MAX_RATIO * net.error for net in self.trained)

    def _train_from_scratch(self) -> None:
        self.tried_from_scratch = True
        side = min(round(self.data.format.side), _LARGEST_FROM_SCRATCH)
        must_compete = self.probes.best and len(self.data.pool) <= _MOST_IMAGES_FOR_FOLDS
        candidate = candidates.from_scratch(
            self.data,
            size=side if self.probes.is_out_of_domain and side > 64 else 0,
            flip=self._use_flips,
            folds=_FOLDS if must_compete else 0,
            balance=self.balance,
        )
        self._train(candidate)

    def _train(self, candidate: Candidate) -> None:
        if isinstance(net := self.search.attempt(candidate), Scored):
            self.trained.append(net)
            if self.search.fallback is None or net.error < self.search.fallback.error:
                self.search.fallback = net

    def _with_tta_if_better(self, net: Scored) -> Scored:
        """Add test-time augmentation only if it clearly wins, since it slows predictions a lot."""
        search, recipe, probe = self.search, net.result.spec.recipe, self.probes.best
        assert recipe
        has_views = recipe.regulariser(Flip).flip or recipe.regulariser(Translate).active
        seconds = 10 * net.seconds_per_image * (len(net.held_out) + len(self.data.test))
        is_late = seconds > search.seconds_left() - search.seconds_to_finish(search.fallback)
        if not has_views or is_late or (probe and net.error > _PROBE_MAX_RATIO * probe.error):
            return net
        try:
            averaged = search.with_tta(net)
        except CANDIDATE_FAILURES:
            return net
        is_better = averaged.lead_over(net) > 2 and averaged.error < net.error - 0.005
        return averaged if is_better else net


def _lacks_weights(outcome: Scored | Failure) -> bool:
    return isinstance(outcome, Failure) and isinstance(outcome.error, UnavailableError)

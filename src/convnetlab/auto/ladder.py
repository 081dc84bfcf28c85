"""The order in which candidates are tried: the cheap first, the dear only if there is cause."""

from convnetlab import clock, progress
from convnetlab.auto.contest import CANDIDATE_FAILURES, Contest
from convnetlab.auto.entries import Entry
from convnetlab.auto.pilot import Pilot, fly_pilot, pretraining_may_help
from convnetlab.auto.probes import MOBILENET, RESNET, Probes
from convnetlab.auto.suiting import DINO, fastnet_for, is_photo_sized, usual_balance
from convnetlab.errors import UnavailableError
from convnetlab.recipe import Recipe

_PILOT_IN_REACH = 2  # times the best probe's error: a full run has a half to a quarter of a pilot's
_PROBE_IN_REACH = 1.7  # times a trained net's error: more images and pixels may make up for that
_POOR = 0.3
_SECONDS_FOR_BOTH = 30  # with less, a probe only takes time from a net that is known to learn
_MOST_TO_FOLD, _FOLDS = 1000, 3
_LEAST_TO_JUDGE_FINE_TUNING = 50
_LARGEST_FROM_SCRATCH = 96
_SECONDS_FOR_DINO = 11  # with less, a try that fails would leave no time for another


def climb(contest: Contest, balance: float | None) -> Entry:
    ladder = _Ladder(contest, usual_balance(contest.data) if balance is None else balance)
    if is_photo_sized(contest.data):
        ladder.for_photos()
    else:
        ladder.for_small_images()
    return ladder.winner()


class _Ladder:
    def __init__(self, contest: Contest, balance: float) -> None:
        self.contest, self.data, self.balance = contest, contest.data, balance
        self.probes, self.trained = Probes(contest, balance), list[Entry]()
        self.tried_from_scratch = False

    def for_photos(self) -> None:
        probes = self.probes
        if clock.seconds_left() > _SECONDS_FOR_DINO and (small := probes.attempt(DINO, 112)):
            probes.climb_sizes(small)
        elif isinstance(self.contest.failure, UnavailableError):
            raise self.contest.failure  # a net from scratch would be far worse
        if probes.leave_much:
            probes.attempt(MOBILENET, 224 if probes.best else 128, lead=1)
        probes.vary_the_head()
        if probes.best and not (probes.is_unusual and probes.leave_much):
            if not len(probes.best.rows):
                self.contest.note("With too few images to compare models, the usual best is used.")
            elif probes.leave_much:
                self.contest.note("Nothing suggests that training would beat frozen features.")
            else:
                self.contest.note("Frozen features leave too few errors for training to pay.")
            return
        if probes.best:
            self.contest.note("The classes differ in ways that pretraining did not teach.")
            probes.attempt(RESNET, 224 if self.data.format.side >= 128 else 128, lead=1)
        pilot = fly_pilot(self.contest, fine=True) if probes.best else None
        if not probes.best or (pilot and pilot.error < _PILOT_IN_REACH * probes.best.error):
            self._from_scratch(pilot)
        if probes.best and not any(entry.error < probes.best.error for entry in self.trained):
            self._fine_tune(pilot)

    def for_small_images(self) -> None:
        probes, pilot = self.probes, fly_pilot(self.contest)
        is_learning = pilot and pilot.error < _POOR
        if not pretraining_may_help(self.data, pilot):
            self.contest.note("The images are too small or too easy for a pretrained net to help.")
        elif clock.seconds_left() > (_SECONDS_FOR_BOTH if is_learning else _SECONDS_FOR_DINO):
            probes.attempt(MOBILENET, 128)
        if isinstance(self.contest.failure, UnavailableError):
            progress.warn("Without pretrained weights, only training from scratch is left.")
        if not probes.best or (pilot and pilot.error < 1.2 * probes.best.error):
            self._from_scratch(pilot)
        if not (probes.best and self._is_in_reach(probes.best)):
            return
        if (dino := probes.attempt(DINO, 112)) and dino is probes.best:
            probes.climb_sizes(dino)
        probes.vary_the_head()
        if probes.is_unusual or probes.best.error > _POOR:
            probes.attempt(RESNET, 128)
        is_promising = not pilot or pilot.error < _PILOT_IN_REACH * probes.best.error
        if not self.trained and probes.leave_much and is_promising:
            self._from_scratch(pilot)

    def winner(self) -> Entry:
        probes, finalists = self.probes, [self._with_or_without_tta(e) for e in self.trained]
        if probes.best and self._is_in_reach(probes.best) and (probe := probes.on_all_images()):
            finalists.insert(0, probe)
        if not finalists and not self.tried_from_scratch and (hurried := self._from_scratch(None)):
            finalists = [hurried]
        if not finalists:
            assert self.contest.failure
            raise self.contest.failure
        best = next(filter(self.contest.can_finish, finalists), finalists[-1])
        for entry in filter(self.contest.can_finish, finalists):
            best = entry if entry.lead_over(best) > 0 else best

        others = [*finalists, *(e for e in probes.by_backbone.values() if e.data is self.data)]
        teams = [
            self.contest.team([best, other])
            for other in dict.fromkeys(others)
            if other is not best and other.error < _PROBE_IN_REACH * best.error
        ]
        team = max(
            filter(self.contest.can_finish, teams), key=lambda t: t.lead_over(best), default=None
        )
        if team and team.lead_over(best) > 1 and team.error <= best.error_on(team.rows):
            best = team
        self.contest.note(f"Chosen: {best.name}.")
        return best

    def _is_in_reach(self, probe: Entry) -> bool:
        return all(probe.error < _PROBE_IN_REACH * entry.error for entry in self.trained)

    def _from_scratch(self, pilot: Pilot | None) -> Entry | None:
        self.tried_from_scratch = True
        size = min(round(self.data.format.side), _LARGEST_FROM_SCRATCH)
        base = Recipe(model="fastnet", size=size if self.probes.is_unusual and size > 64 else 0)
        must_compete = self.probes.best and len(self.data.pool) <= _MOST_TO_FOLD
        recipe = base.change(
            **fastnet_for(base, self.data),
            flip=bool(pilot and pilot.mirrors),
            folds=_FOLDS if must_compete else 0,
            use_val=True,
            balance=self.balance,
        )
        return self._train("fastnet from scratch", recipe)

    def _fine_tune(self, pilot: Pilot | None) -> None:
        start = self.probes.by_backbone.get(DINO)
        if start and start.recipe and len(self.data.val) >= _LEAST_TO_JUDGE_FINE_TUNING:
            recipe = Recipe(
                model=DINO,
                size=min(start.recipe.sample.size, 154),
                finetune=True,
                resized_crop=0,  # a crop could cut away the one detail that decides the class
                translate=4,
                flip=bool(pilot and pilot.mirrors),
                use_val=True,
                balance=self.balance,
            )
            self._train(f"DINOv2-small at {recipe.sample.size} px, fine-tuned", recipe)

    def _train(self, name: str, recipe: Recipe) -> Entry | None:
        if entry := self.contest.enter(name, recipe):
            self.trained.append(entry)
            fallback = self.contest.fallback
            if fallback is None or entry.error < fallback.error:
                self.contest.fallback = entry
        return entry

    def _with_or_without_tta(self, entry: Entry) -> Entry:
        """It makes every prediction five or ten times as dear, so it must clearly win."""
        recipe = Recipe.restore(entry.learned.blueprint.recipe or {})
        seconds = 10 * entry.seconds_an_image * (len(entry.rows) + len(self.data.test))
        spare = clock.seconds_left() - self.contest.seconds_owed(self.contest.fallback)
        is_behind = self.probes.best and entry.error > _PROBE_IN_REACH * self.probes.best.error
        if not (recipe["flip"] or recipe["translate"]) or seconds > spare or is_behind:
            return entry
        try:
            name, with_tta = f"{entry.name}, with TTA", recipe.change(tta=True)
            averaged = self.contest.reframed(entry, name, with_tta)
        except CANDIDATE_FAILURES:
            return entry
        return (
            averaged
            if averaged.lead_over(entry) > 2 and averaged.error < entry.error - 0.005
            else entry
        )

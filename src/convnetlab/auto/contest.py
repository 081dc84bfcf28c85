"""Learning candidates one by one within the time that is left, and keeping the record."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convnetlab import clock, progress
from convnetlab.auto.entries import Entry
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.errors import ConvnetlabError, DivergedError, TooLargeError, UnavailableError
from convnetlab.learn import Learned, judged, learn, together
from convnetlab.nets.backbone import Timm, published_settings
from convnetlab.recipe import Recipe
from convnetlab.run import Attempt

SECONDS_TO_CLOSE = 2
"""For the page and for saving."""

CANDIDATE_FAILURES = (
    *(clock.OutOfTimeError, UnavailableError, TooLargeError, DivergedError),
    *(RuntimeError, MemoryError),  # PyTorch's, such as running out of a GPU's memory
)
"""What ends one candidate, and not the search."""

_SECONDS_TO_START = 1
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class Choice:
    learned: Learned
    notes: tuple[str, ...]
    tried: tuple[Attempt, ...]


class Contest:
    def __init__(self, data: Splits, conditions: Conditions) -> None:
        self.data, self.conditions = data, conditions
        self.fallback: Entry | None = None
        """The best so far. Time is kept back to finish it."""
        self.failure: ConvnetlabError | None = None
        """Why the last candidate dropped out, if it did."""
        self._entries: list[Entry | Attempt] = []
        self._notes: list[str] = []

    def note(self, text: str) -> None:
        progress.say(text)
        self._notes.append(text)

    def insist(self, name: str, recipe: Recipe) -> Entry:
        progress.say(f"Fitting {name} on {self.conditions.hardware}")
        return self._record(name, recipe, self._learn_in_time(recipe, self.data), self.data)

    def enter(self, name: str, recipe: Recipe, data: Splits | None = None) -> Entry | None:
        """None if it drops out. `data` is a part of the whole, for a first look."""
        data, self.failure = data or self.data, None
        try:
            entry = self._record(name, recipe, self._learn_in_time(recipe, data), data)
        except CANDIDATE_FAILURES as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            failure = ConvnetlabError(f"{name} failed: {cause}")
            self.failure = (
                error.with_traceback(None) if isinstance(error, ConvnetlabError) else failure
            )
            is_late = isinstance(error, clock.OutOfTimeError)
            why = "It would not fit the budget." if is_late else cause
            self._entries.append(Attempt(name=name, outcome=why))
            progress.say(f"Passed over {name}. {why}")
            return None
        score = f"{1 - entry.error:.1%} of {len(entry.rows):,} held-out images"
        progress.say(f"{name}: {score if len(entry.rows) else 'no image is left to judge it on'}")
        return entry

    def reframed(self, entry: Entry, name: str, recipe: Recipe) -> Entry:
        """The same weights under a recipe that differs only in how the model is evaluated."""
        return self._record(name, recipe, judged(entry.learned, recipe, self.data), self.data)

    def team(self, members: Sequence[Entry]) -> Entry:
        learned = together([member.learned for member in members], self.data)
        name = " + ".join(member.name for member in members)
        entry = Entry(f"ensemble: {name}", None, learned, self.data, members[0].balance)
        entry.seconds_an_image = sum(member.seconds_an_image for member in members)
        self._entries.append(entry)
        return entry

    def seconds_owed(self, entry: Entry | None) -> float:
        """To finish the run with this entry as its model."""
        return SECONDS_TO_CLOSE + (entry.seconds_an_image * len(self.data.test) if entry else 0)

    def can_finish(self, entry: Entry) -> bool:
        return self.seconds_owed(entry) < clock.seconds_left()

    def close(self, winner: Entry) -> Choice:
        tried = [e if isinstance(e, Attempt) else _attempt(e, winner) for e in self._entries]
        notes = (*self._notes, *winner.learned.notes)
        return Choice(winner.learned, notes, tuple(tried) if len(tried) > 1 else ())

    def _learn_in_time(self, recipe: Recipe, data: Splits) -> Learned:
        """A net that trains gives up its folds, and then steps, until it fits."""
        if isinstance(recipe.net, Timm):
            published_settings(recipe.model)  # timm is slow to import, which says nothing of pace
        try:
            with clock.within(self._seconds_for(recipe, data)):
                clock.require(_SECONDS_TO_START)
                return learn(recipe, data, self.conditions)
        except clock.OutOfTimeError as error:
            if not recipe.training:
                raise
            if recipe.sample.folds:
                return self._learn_in_time(recipe.change(folds=0), data)
            steps = int(0.8 * error.share * _steps(recipe, data))
            if _steps(recipe, data) <= _FEWEST_STEPS or not error.share:
                raise
            steps = max(steps, _FEWEST_STEPS)
            learned = self._learn_in_time(recipe.change(steps=steps), data)
        said = f"To fit the budget, training was shortened from {_steps(recipe, data):,} steps."
        others = (note for note in learned.notes if not note.startswith("To fit the budget"))
        return replace(learned, notes=(said, *others))

    def _seconds_for(self, recipe: Recipe, data: Splits) -> float:
        """Its share of the time, such that it or the fallback can still be finished."""
        if recipe.training:
            work = 3 * _steps(recipe, data) * recipe.training.schedule.batch_size
            later = len(self.data.val) + len(self.data.test)
        else:
            work, later = len(data.pool), len(self.data.test)
        for_itself = (clock.seconds_left() - SECONDS_TO_CLOSE) * work / (work + later)
        for_itself += _SECONDS_TO_START * later / (work + later)
        return min(for_itself, clock.seconds_left() - self.seconds_owed(self.fallback))

    def _record(self, name: str, recipe: Recipe, learned: Learned, data: Splits) -> Entry:
        entry = Entry(name, recipe, learned, data, recipe.sample.balance)
        if clock.has_deadline():
            model = learned.model
            size = self.conditions.hardware.batch_size(model.working_size)
            batch, started = self.data.pool.images[: min(size, 64)], time.perf_counter()
            model.sweep(model, batch)
            entry.seconds_an_image = (time.perf_counter() - started) / len(batch)
        self._entries.append(entry)
        return entry


def _steps(recipe: Recipe, data: Splits) -> int:
    assert recipe.training
    return recipe.training.schedule.total_steps(len(data.train) * recipe.training.copies)


def _attempt(entry: Entry, winner: Entry) -> Attempt:
    if entry is winner:
        outcome = "Chosen."
    elif any(entry.learned is member for member in winner.learned.members):
        outcome = "A member of the chosen ensemble."
    elif entry.data is not winner.data:
        outcome = f"A first look, on {len(entry.data.pool):,} of the images."
    elif not len(entry.shared_rows(winner)):
        outcome = "It could not be compared."
    else:
        rows, lead = entry.shared_rows(winner), winner.lead_over(entry)
        verdict = "Clearly behind" if lead > 2 else "Behind" if lead > 0 else "About level"
        outcome = f"{verdict}: the chosen one gets {1 - winner.error_on(rows):.1%}"
        if len(rows) < len(entry.rows):
            outcome += f" against its {1 - entry.error_on(rows):.1%} on {len(rows):,}"
        outcome += " of the same images."
    if not len(entry.rows):
        return Attempt(name=entry.name, outcome=outcome)
    return Attempt(
        name=entry.name,
        accuracy=1 - entry.error,
        loss=entry.losses(entry.rows).mean().item(),
        count=len(entry.rows),
        seconds=entry.learned.seconds,
        outcome=outcome,
    )

"""Deadlines. Long work reports its pace, and learns early if it cannot finish in time."""

import time
from dataclasses import dataclass
from math import inf

from convnetlab.utils.errors import InputError

_POINT_OF_NO_RETURN = 1 / 3


class OutOfTimeError(InputError):
    """Work would not end by its deadline."""

    def __init__(self, needed: float, available: float) -> None:
        super().__init__(
            f"The budget cannot be met: even the quickest way needs about "
            f"{max(1, needed - available):.0f} s more. Raise --budget, or leave it out."
        )
        self.share = max(0, available / needed)
        """The share of the work that would have fitted."""


@dataclass(frozen=True)
class Deadline:
    """A moment on the monotonic clock."""

    at: float

    @classmethod
    def after(cls, budget: float | None, *, spent: float = 0) -> "Deadline":
        """Make the deadline for a budget in seconds, of which `spent` are gone already."""
        if budget is None:
            return NO_DEADLINE
        if not budget > 0:
            raise InputError(f"The budget must be a number of seconds above zero, not {budget}.")
        return cls(time.monotonic() + budget - spent)

    @property
    def is_set(self) -> bool:
        return self.at < inf

    def seconds_left(self) -> float:
        return self.at - time.monotonic()

    def has_passed(self) -> bool:
        return self.seconds_left() < 0

    def within(self, seconds: float) -> "Deadline":
        """Return the earlier of this deadline and one so many seconds from now."""
        return Deadline(min(self.at, time.monotonic() + seconds))

    def require(self, seconds: float) -> None:
        """Raise `OutOfTimeError` unless so many seconds are left."""
        if seconds > self.seconds_left():
            raise OutOfTimeError(seconds, self.seconds_left())


NO_DEADLINE = Deadline(inf)


class Pace:
    """A rate monitor that raises `OutOfTimeError` early if some work would miss a deadline.

    Call it with each amount done. After a third of the work, giving up saves too little.
    """

    def __init__(self, deadline: Deadline, total: float, *, starts_slowly: bool = False) -> None:
        self._deadline, self._total, self._done = deadline, total, 0.0
        self._min_elapsed = 2 if starts_slowly else 0.4
        self._start: tuple[float, float] | None = None

    def __call__(self, amount: float) -> None:
        self._done += amount
        if self._start is None:  # the first piece includes warming up
            self._start = time.monotonic(), self._done
        elapsed = time.monotonic() - self._start[0]
        if elapsed > self._min_elapsed and self._done < _POINT_OF_NO_RETURN * self._total:
            rate = (self._done - self._start[1]) / elapsed
            self._deadline.require((self._total - self._done) / rate)

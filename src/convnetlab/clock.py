"""Deadlines. Long work reports its pace, and learns early if it cannot finish in time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

from convnetlab.errors import InputError

_deadline = ContextVar("deadline", default=inf)

_POINT_OF_NO_RETURN = 1 / 3


class OutOfTimeError(InputError):
    def __init__(self, needed: float, available: float) -> None:
        super().__init__(
            f"The budget cannot be met: even the quickest way needs about "
            f"{max(1, needed - available):.0f} s more. Raise --budget, or leave it out."
        )
        self.share = max(0, available / needed)
        """Of the work, that would have fitted."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Set a deadline for the block, unless an earlier one is in force."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()


def has_deadline() -> bool:
    return _deadline.get() < inf


def require(seconds: float) -> None:
    if seconds > seconds_left():
        raise OutOfTimeError(seconds, seconds_left())


class Pace:
    """Call it with each amount done. It raises while giving up still saves most of the time."""

    def __init__(self, total: float, *, starts_slowly: bool = False) -> None:
        self._total, self._done = total, 0.0
        self._seconds_to_judge = 2 if starts_slowly else 0.4
        self._start: tuple[float, float] | None = None

    def __call__(self, amount: float) -> None:
        self._done += amount
        if self._start is None:  # the first piece includes warming up
            self._start = time.monotonic(), self._done
        watched = time.monotonic() - self._start[0]
        if watched > self._seconds_to_judge and self._done < _POINT_OF_NO_RETURN * self._total:
            require((self._total - self._done) * watched / (self._done - self._start[1]))

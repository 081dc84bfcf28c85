"""Progress, as a callback. The callback may raise an error to cancel the work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class ProgressUpdate(NamedTuple):
    """The progress of one stage of the work, as a callback receives it."""

    stage: str
    """Such as `Reading images` or `Training`. One stage may run inside another."""
    done: float
    total: float | None
    """In the same unit as `done`, if it is known."""
    is_last: bool = False
    """Whether the stage has ended, with or without success."""


ProgressCallback = Callable[[ProgressUpdate], None] | None
"""None reports to no one."""


@contextmanager
def track(
    progress: ProgressCallback, stage: str, total: float | None
) -> Iterator[Callable[[float], None]]:
    """Report a stage's start and end, and yield the function that reports each amount done."""
    if progress is None:
        yield lambda amount: None
        return
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount
        progress(ProgressUpdate(stage, done, total))

    try:
        advance(0)
        yield advance
    finally:
        progress(ProgressUpdate(stage, done, total, is_last=True))

"""Messages and progress bars, all on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class _StandardError:
    """Standard error as it is now. If no one reads it any more, the work still goes on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError, AttributeError):  # broken, closed or None
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        pass


console = Console(
    file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True
)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"Warning: {message}", style="yellow")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence messages and progress bars inside a `with` block."""
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before


@contextmanager
def bar(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a bar with the time left, and yield the function that advances it.

    Work that has no description is too brief for a bar.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    if not description or console.quiet or not (console.is_terminal or console.is_jupyter):
        yield lambda amount: None
        return
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)

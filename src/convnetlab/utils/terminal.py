"""Showing log messages and progress bars on standard error, which is the default for both."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from convnetlab.utils.progress import ProgressUpdate


class _StandardError:
    """A proxy for the current `sys.stderr` that ignores write errors, so the work goes on."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError, AttributeError):  # broken, closed or None
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        pass


class _ConsoleHandler(logging.Handler):
    """A handler that prints above the bars, unless the program's own logging prints already."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = (getattr(handler, "stream", self) for handler in logging.root.handlers)
        if _package_logger.propagate and any(s in (sys.stderr, sys.stdout) for s in streams):
            return
        if record.levelno >= logging.WARNING:
            _console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            _console.print(record.getMessage())


_console = Console(
    file=cast(IO[str], _StandardError()), markup=False, highlight=False, emoji=False, soft_wrap=True
)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeRemainingColumn(),
    TextColumn("left"),
    console=_console,
    transient=True,
    refresh_per_second=4,
    redirect_stdout=False,
)
_open_bars: dict[tuple[int, str], TaskID] = {}
_bars_lock = threading.Lock()

_package_logger = logging.getLogger("convnetlab")
_package_logger.addHandler(_ConsoleHandler())
_package_logger.setLevel(_package_logger.level or logging.INFO)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence messages and progress bars inside a `with` block."""
    before = _package_logger.level
    _package_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _package_logger.setLevel(before)


def show_bars(update: ProgressUpdate) -> None:
    """Draw a bar for each stage, in a terminal or with ipywidgets. This is the default callback."""
    key = threading.get_ident(), update.stage
    with _bars_lock:
        if key not in _open_bars:
            can_draw = find_spec("ipywidgets") if _console.is_jupyter else _console.is_terminal
            if not (can_draw and _package_logger.isEnabledFor(logging.INFO)):
                return
            _open_bars[key] = _bars.add_task(update.stage, total=update.total)
            _bars.start()
        _bars.update(_open_bars[key], completed=update.done)
        if update.is_last:
            _bars.remove_task(_open_bars.pop(key))
            if not _open_bars:
                _bars.stop()

"""Helpers for paths, atomic writes and CSV text that is safe in spreadsheets."""

import csv
import io
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TypeGuard

from convnetlab.utils.errors import InputError

StrPath = str | os.PathLike[str]

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]+$)")


def is_path(value: object) -> TypeGuard[StrPath]:
    return isinstance(value, str | os.PathLike)


def as_path(path: StrPath) -> Path:
    """Convert to a `Path`, expanding `~`."""
    return Path(path).expanduser()


def is_clutter(name: str) -> bool:
    """Test whether a file or folder was left by a system or a tool, not made by the user."""
    return name.startswith((".", "~$")) or name in {"__MACOSX", "__pycache__", "@eaDir"}


def holds_files(folder: Path) -> bool:
    """Test whether the folder exists and has anything of the user's in it."""
    return folder.exists() and not all(is_clutter(path.name) for path in folder.iterdir())


def shortened(name: str) -> str:
    """Cut a file's name so that a prefix and a suffix fit within the usual limit of 255 bytes."""
    return name.encode(errors="ignore")[:200].decode(errors="ignore")


def unused_path(path: Path) -> Path:
    """Return `path` if it is free, or else the first free one of `path-2`, `path-3`, ..."""
    stem, suffix = (path.stem, path.suffix) if path.is_file() else (path.name, "")
    numbered = (path.with_name(f"{stem}-{number}{suffix}") for number in count(2))
    return path if not path.exists() else next(other for other in numbered if not other.exists())


def check_writable(folder: Path) -> None:
    """Refuse now, without creating anything, a folder that could not be written later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is a file. Choose another place.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is read-only. Choose another place.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{shortened(path.name)}.{uuid.uuid4().hex}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """Write all the files aside, then move them into place in the order given."""
    with ExitStack() as stack:
        for path, content in reversed(list(contents.items())):
            data = content.encode(errors="replace") if isinstance(content, str) else content
            with stack.enter_context(staged(path)).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the content


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Format rows as CSV, escaping the cells that a spreadsheet would take for formulas."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        cells = (row.get(column) for column in columns)
        writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells)
    return text.getvalue()

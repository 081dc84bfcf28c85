"""The table that `predict --out` writes. People correct it by hand, so it is replaced with care."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from convnetlab.utils.cache import cache_folder
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import check_writable, csv_text, unused_path, write_files

_COLUMNS = ("path", "label", "confidence")


def check_replaceable(path: Path, *, overwrite: bool) -> None:
    """Refuse a file, unless it is still just as `predict` wrote it or `overwrite` is set."""
    check_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file, such as predictions.csv.")
    if not overwrite and _may_hold_edits(path):
        raise InputError(
            f"{path} exists, and may hold something other than predictions, such as your "
            "corrections. Choose another --out, or add --overwrite."
        )


def write(path: Path, predictions: Sequence[Mapping[str, Any]], *, overwrite: bool) -> Path:
    """Write the table and return its path, which is a new one if the file was edited meanwhile."""
    if not overwrite and _may_hold_edits(path):
        path = unused_path(path)
    rows = ({**row, "path": _not_a_formula(row["path"])} for row in predictions)
    content = csv_text(_COLUMNS, rows).encode(errors="surrogateescape")  # names keep their bytes
    write_files({path: content})
    with suppress(OSError):  # without the hash, replacing the table takes --overwrite
        write_files({_hash_file(path): hashlib.sha256(content).hexdigest()})
    return path


def _may_hold_edits(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return False
    with suppress(OSError), path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return _hash_file(path).read_bytes() != digest.encode()
    return True


def _hash_file(path: Path) -> Path:
    """Return the path of the file that holds the hash of what was last written to `path`."""
    return cache_folder() / "tables" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _not_a_formula(path: str) -> str:
    """Prefix ./ to a path that looks like a formula. The usual apostrophe would spoil it."""
    return f".{os.sep}{path}" if path.startswith(tuple("=@+-\t\r")) else path

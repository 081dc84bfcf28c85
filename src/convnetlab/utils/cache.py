"""The cache folder. Anything in it can be made again, so it is safe to delete at any time."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from convnetlab.utils.errors import InputError

_LIMITED_FOLDERS = ("images", "features")
"""The folders that the size limit covers. Downloaded data sets are kept apart."""

_ENTRY = r"[0-9a-f]{32}\.cache"  # nothing else is ever deleted
_DEFAULT_GIGABYTES = 20
_SECONDS_UNTIL_ABANDONED = 3600


def cache_folder() -> Path:
    return Path(os.environ.get("CONVNETLAB_CACHE") or user_cache_path("convnetlab")).expanduser()


def size_limit() -> float:
    """Return the cache's size limit in bytes."""
    setting = os.environ.get("CONVNETLAB_CACHE_GB") or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 1e9
    raise InputError(f"CONVNETLAB_CACHE_GB must be a number of gigabytes, not '{setting}'.")


def make_room(needed: int) -> bool:
    """Delete the least recently used entries until `needed` bytes fit. Return whether they do."""
    entries = []
    for path in (path for name in _LIMITED_FOLDERS for path in (cache_folder() / name).rglob("*")):
        with suppress(OSError):  # another process may be trimming too
            stat = path.stat()
            is_old = time.time() - stat.st_mtime > _SECONDS_UNTIL_ABANDONED
            if is_old and re.fullmatch(rf"\.{_ENTRY}\.\w+\.part", path.name):
                path.unlink()
            elif re.fullmatch(_ENTRY, path.name):
                entries.append((stat.st_mtime, stat.st_size, path))
    fits = needed <= size_limit()
    excess = sum(size for _, size, _ in entries) + needed * fits - size_limit()
    for _, size, path in sorted(entries):
        if excess > 0:
            with suppress(OSError):
                path.unlink()
                excess -= size
    return fits


def mark_used(path: Path) -> None:
    """Touch an entry, so that `make_room` deletes it last."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)  # finer than the time that the system would give

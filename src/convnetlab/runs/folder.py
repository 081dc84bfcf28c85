"""Locked, atomic writes to a run's folder: one writer at a time, and all files or none.

`.unfinished` holds the lock and the checkpoints. A finished run's files are written there too, and
one rename, to `incoming`, makes them the run. They are then moved out one by one, and until that
is done readers look in both places.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from convnetlab.utils.errors import ConvnetlabError, InputError
from convnetlab.utils.files import check_writable, holds_files, write_files

RECORD, WEIGHTS, EVIDENCE = "run.json", "model.safetensors", "evidence.safetensors"
RECIPE, INSPECTION, REPORT = "recipe.toml", "inspection.safetensors", "report.html"

_UNFINISHED, _INCOMING, _JOB = ".unfinished", "incoming", "job"
_OPTIONAL = RECIPE, INSPECTION, REPORT


class BusyError(InputError):
    """Another command is writing to the folder."""


def locate(folder: Path, name: str) -> Path:
    """Return the path of one of the run's files, even if saving was interrupted."""
    incoming = folder / _UNFINISHED / _INCOMING / name
    return incoming if incoming.exists() else folder / name


def is_unfinished(folder: Path) -> bool:
    """Say whether a command is writing to the folder, or was interrupted there."""
    return (folder / _UNFINISHED).is_dir()


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Raise unless the folder is new or empty, or holds a run and `overwrite` is set."""
    check_writable(folder)
    if locate(folder, RECORD).exists():
        if not overwrite:
            raise InputError(f"{folder} holds a run. Choose another --out, or add --overwrite.")
    elif holds_files(folder):
        raise InputError(f"{folder} holds other files. Give --out a new or empty folder.")


def default_folder(stem: Path, job: str) -> Path:
    """Pick from `stem`, `stem-2`, ... the first that is free or where this job was interrupted."""

    def awaits_job(folder: Path) -> bool:
        with suppress(OSError), _locked(folder):
            return (
                not holds_files(folder) and (folder / _UNFINISHED / _JOB).read_text("ascii") == job
            )
        return False

    for number in count(1):
        folder = stem.with_name(f"{stem.name}-{number}") if number > 1 else stem
        with suppress(BusyError):
            if not folder.exists() or (is_unfinished(folder) and awaits_job(folder)):
                return folder
    raise AssertionError


@contextmanager
def claim(folder: Path, job: str = "") -> Iterator[Path]:
    """Lock the folder, and yield the place for checkpoints. They outlast only an interruption."""
    check_writable(folder)
    work = folder / _UNFINISHED
    created = list(takewhile(lambda path: not path.exists(), (work, *work.absolute().parents)))
    work.mkdir(parents=True, exist_ok=True)
    clean_up = False
    try:
        with _locked(folder):
            _move_incoming(folder)
            if job:
                write_files({work / _JOB: job})
            try:
                yield work
                clean_up = True
            except ConvnetlabError:
                clean_up = bool(created)  # an earlier attempt's checkpoints may serve yet
                raise
            finally:
                if clean_up:
                    shutil.rmtree(work, ignore_errors=True)
    finally:
        for path in (work, *created) if clean_up else ():
            with suppress(OSError):  # it is not empty. Windows keeps the lock's file until now.
                (path / "lock").unlink(missing_ok=True) if path == work else None
                path.rmdir()


@contextmanager
def claim_for_run(folder: Path, job: str = "", *, overwrite: bool) -> Iterator[Path]:
    """Check that a run may be written to the folder, and `claim` it."""
    check_destination(folder, overwrite=overwrite)
    with claim(folder, job) as work:
        check_destination(folder, overwrite=overwrite)  # now that no one else can write there
        yield work


def commit(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Replace the run in a claimed folder with these files, atomically."""
    draft = folder / _UNFINISHED / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    # An empty file stands for one that the new run lacks and an old one may have had.
    write_files({draft / name: files.get(name, b"") for name in (*files, *_OPTIONAL)})
    draft.rename(draft.with_name(_INCOMING))
    _move_incoming(folder)


def _move_incoming(folder: Path) -> None:
    """Finish a commit: move its files from `incoming` into the folder."""
    incoming = folder / _UNFINISHED / _INCOMING
    if incoming.is_dir():
        for name in (*_OPTIONAL, WEIGHTS, EVIDENCE, RECORD):
            if (path := incoming / name).exists() and path.stat().st_size:
                path.replace(folder / name)
            elif path.exists():
                (folder / name).unlink(missing_ok=True)
                path.unlink()
        shutil.rmtree(incoming)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when the process ends, however it ends."""
    try:
        lock = FileLock(folder / _UNFINISHED / "lock").acquire(blocking=False)
    except Timeout:
        raise BusyError(
            f"Another command is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    with lock:
        yield

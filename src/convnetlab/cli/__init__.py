"""The command line: parse, call, print. It imports PyTorch only once a command runs."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from pathlib import Path

from convnetlab.utils.errors import ConvnetlabError, InputError


def main() -> None:
    """Run the command line. Exit with 2 for bad input, and with 1 for other failures."""
    from convnetlab.cli.commands import app

    # On Windows, a pipe or a file gets a legacy code page, which lacks signs such as ε.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_memory()
    # Importing PyTorch makes a million objects that live to the end. Scanning them costs a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="convnetlab")
    except (ConvnetlabError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def tune_memory() -> None:
    """Have glibc keep each step's buffers, and PyTorch ask for huge pages. Call it before torch."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**27)

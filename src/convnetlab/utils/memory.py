"""Settings of the memory allocator, for processes that are our own."""

import ctypes
import os
import platform
import sys
from pathlib import Path


def tune_memory() -> None:
    """Have glibc keep each step's buffers, and PyTorch ask for huge pages. Call it before torch."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**27)

"""Tensors that may be larger than memory. Large ones live in files, and the system pages them."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from convnetlab.utils.cache import cache_folder

LARGEST_IN_MEMORY = 2**28
_CHUNK_BYTES = 2**24


def chunks(rows: Any) -> Iterator[Any]:
    """Slice a tensor or an array into chunks small enough to compute on. An empty one gives one."""
    step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    return (rows[start : start + step] for start in range(0, max(1, len(rows)), step))


def gather_chunks(images: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield `images[rows]`, a chunk at a time."""
    step = max(1, _CHUNK_BYTES // max(1, images[:1].nbytes))
    return (gather(images, some) for some in rows.split(step))


def gather(images: Tensor, rows: Tensor) -> Tensor:
    """Return `images[rows]`, channels-last. Selecting in memory order copies whole images."""
    return images.movedim(1, -1).index_select(0, rows.to(images.device)).movedim(-1, 1)


def collect(parts: Iterable[Tensor], most: int) -> Tensor:
    """Concatenate up to `most` rows of (C, ...), channels-last, in a mapped file if large."""
    parts = iter(parts)
    first = next(parts)
    if most * first.shape[1:].numel() * first.element_size() > LARGEST_IN_MEMORY:
        with _scratch_file() as file:
            return mapped(file, write(chain([first], parts), file), first)
    result, filled = first.new_empty(most, *first.movedim(1, -1).shape[1:]).movedim(-1, 1), 0
    for part in chain([first], parts):
        result[filled : filled + len(part)] = part
        filled += len(part)
    return result[:filled]


def write(parts: Iterable[Tensor], file: IO[bytes]) -> int:
    """Write the rows to a file and count them. Through a map, a full disk would be a crash."""
    count = 0
    for part in parts:
        file.write(part.movedim(1, -1).contiguous().flatten().numpy().data)
        count += len(part)
    file.flush()
    return count


def mapped(file: IO[bytes], count: int, like: Tensor) -> Tensor:
    """Map the rows that `write` put at the start of a file, copy-on-write if possible."""
    if not count:
        return like[:0]
    shape = count, *like.movedim(1, -1).shape[1:]
    return torch.from_numpy(_private_map(file, like.numpy().dtype, shape)).movedim(-1, 1)


def _private_map(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    try:
        return np.memmap(file, dtype, "c", shape=shape)
    except OSError:  # the system will not promise private memory for more than it has
        if not file.writable():
            raise
        return np.memmap(file, dtype, "r+", shape=shape)


def _scratch_file() -> IO[bytes]:
    """Open a temporary file, by preference in the cache: the system's folder is often memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    return tempfile.TemporaryFile()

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
    """A tensor or an array, in slices small enough to compute on. An empty one has one slice."""
    step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    return (rows[start : start + step] for start in range(0, max(1, len(rows)), step))


def gather_chunks(images: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """`images[rows]`, a chunk at a time."""
    step = max(1, _CHUNK_BYTES // max(1, images[:1].nbytes))
    return (gather(images, some) for some in rows.split(step))


def gather(images: Tensor, rows: Tensor) -> Tensor:
    """`images[rows]`, channels-last. Selecting in memory order copies whole images at a time."""
    return images.movedim(1, -1).index_select(0, rows.to(images.device)).movedim(-1, 1)


def collect(parts: Iterable[Tensor], most: int) -> Tensor:
    """`torch.cat` for up to `most` rows of (C, ...), which are stored channels-last."""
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
    """Returns the number of rows. Writing through a map would turn a full disk into a crash."""
    count = 0
    for part in parts:
        file.write(part.movedim(1, -1).contiguous().flatten().numpy().data)
        count += len(part)
    file.flush()
    return count


def mapped(file: IO[bytes], count: int, like: Tensor) -> Tensor:
    """The rows that `write` put at the start of a file. Changing them leaves the file as it is."""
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
    """It vanishes with the process. The system's folder comes second, since it is often memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    return tempfile.TemporaryFile()

"""Decoding many files into one tensor, in threads."""

import hashlib
import heapq
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import log2, sqrt
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from convnetlab.data.chunked import collect
from convnetlab.data.decoding.decode import UnreadableImageError, decode, read_header
from convnetlab.data.decoding.outliers import is_common, most_outliers, trimmed_extrema
from convnetlab.data.decoding.transparency import BACKGROUNDS, choose_background
from convnetlab.data.decoding.value_range import rounded_range
from convnetlab.data.image_format import MAX_SIDE, ImageFormat, Resize
from convnetlab.utils.deadline import NO_DEADLINE, Deadline, Pace
from convnetlab.utils.pixels import Size
from convnetlab.utils.progress import ProgressCallback, track

DEFAULT_SIDE = 224
METADATA_DTYPE = np.dtype(
    [
        ("id", "i8"),
        ("taken", "f8"),
        ("coloured", "?"),
        ("low", "f8"),
        ("high", "f8"),
        ("integers", "?"),
        ("hidden", "?", len(BACKGROUNDS)),
    ]
)
"""A file's metadata, as the cache stores it. 8-bit images have no `low` or `high`."""

_HEADERS_READ = 100
_SIDES = (*range(1, 16), *(n << k for k in range(2, 7) for n in (4, 5, 6, 7)))  # 16, 20, ... 448
_LONG, _LONGEST = 1.6, 16  # ratios of the sides; a camera's 3:2 is not long
_FILES_A_TASK = 8
_BYTES_A_CHUNK = 2**25


@dataclass(frozen=True)
class Decoded:
    """The result of decoding many images: pixels, metadata and failures."""

    images: torch.Tensor
    """The readable images, in order."""
    metadata: NDArray[Any]
    format: ImageFormat
    unreadable: dict[int, str]
    """For the position of each other file, the reason."""
    pixel_hashes: torch.Tensor | None = None
    """If they are known already."""


@dataclass(frozen=True)
class CachedImages:
    """The files whose pixels can be reused from an earlier decoding."""

    decoded: Decoded
    rows: dict[int, int]
    """For a file's position, its row in `decoded`."""


def choose_format(
    paths: Sequence[Path], side: int | None, resize: Resize, largest: int = DEFAULT_SIDE
) -> ImageFormat:
    """Choose the size, and guess the channels, from the headers of some files.

    Small images keep the size that nearly all of them have. Others get about their typical area,
    up to `largest` squared: as squares or, if nearly all are long the same way, in their shape.
    """
    sizes, coloured = [], []
    # Chosen by name, so that nearly the same files are looked at after others come or go.
    for path in heapq.nsmallest(_HEADERS_READ, paths, lambda p: zlib.crc32(os.fsencode(p.name))):
        with suppress(UnreadableImageError):
            size, is_coloured = read_header(path)
            sizes.append(size)
            coloured.append(is_coloured)
        if side and sum(coloured) > most_outliers(_HEADERS_READ):
            break
    height, width = (side, side) if side else _usual_size(sizes or [(1, 1)], largest)
    channels: Literal[1, 3] = 3 if is_common(np.array(coloured)) else 1
    return ImageFormat(
        height=height, width=width, channels=channels, resize=resize, whole_files=True
    )


def _usual_size(sizes: list[Size], largest: int) -> Size:
    [(commonest, count)] = Counter(sizes).most_common(1)
    typical = median(sqrt(height * width) for height, width in sizes)
    exceptions = max(most_outliers(len(sizes)), len(sizes) // 10)
    is_shared = len(sizes) - count <= exceptions
    if is_shared and round(typical) <= largest and max(commonest) <= MAX_SIDE:
        return commonest
    side = min((side for side in _SIDES if side <= largest), key=lambda side: abs(side - typical))
    ratios = [height / width for height, width in sizes]
    tall, wide = sum(r >= _LONG for r in ratios), sum(r <= 1 / _LONG for r in ratios)
    if len(sizes) - max(tall, wide) > exceptions or not max(tall, wide):
        return side, side
    # In coarse steps, so that a few more files seldom change it.
    stretch = 2 ** (round(4 * log2(min(max(median(ratios), 1 / _LONGEST), _LONGEST))) / 8)
    return max(1, round(side * stretch)), max(1, round(side / stretch))


def needed_format(guess: ImageFormat, metadata: NDArray[Any]) -> ImageFormat:
    """Adapt the channels, range and background of `guess` to the files, ignoring outliers."""
    is_high_depth, value_range = np.isfinite(metadata["low"]), None
    if is_common(is_high_depth):
        high_depth = metadata[is_high_depth]
        extrema = trimmed_extrema(high_depth["low"], high_depth["high"])
        value_range = rounded_range(*extrema, integers=not is_common(~high_depth["integers"]))
    needs = {
        "channels": 3 if is_common(metadata["coloured"]) else 1,
        "value_range": value_range,
        "background": choose_background(metadata["hidden"]),
    }
    return guess.model_copy(update=needs)


def decode_all(
    paths: Sequence[Path],
    image_format: ImageFormat,
    cached: CachedImages | None = None,
    progress: ProgressCallback = None,
    deadline: Deadline = NO_DEADLINE,
) -> Decoded:
    """Decode files to one format, in threads, reusing any that are `cached`."""
    shape = (*image_format.size, image_format.channels)
    metadata, unreadable = np.zeros(len(paths), METADATA_DTYPE), dict[int, str]()
    pace = Pace(deadline, len(paths))
    reusable = cached.rows if cached and cached.decoded.format == image_format else {}

    def fill(pixels: NDArray[np.uint8], start: int, rows: range) -> int:
        for row in rows:
            if cached and row in reusable:
                pixels[row - start] = cached.decoded.images[reusable[row]].permute(1, 2, 0).numpy()
                metadata[row] = cached.decoded.metadata[reusable[row]]
                continue
            try:
                image = decode(paths[row], image_format)
            except UnreadableImageError as error:
                unreadable[row] = error.reason
                continue
            pixels[row - start] = image.as_bytes(image_format.value_range)
            low, high = image.extrema or (np.nan, np.nan)
            about = image.taken, image.coloured, low, high, image.integers, image.hidden
            metadata[row] = file_id(paths[row]), *about
        return len(rows)

    def chunks() -> Iterator[torch.Tensor]:
        size = max(_FILES_A_TASK, _BYTES_A_CHUNK // int(np.prod(shape)))
        buffer = np.empty((min(size, len(paths)), *shape), np.uint8)
        for rows in _ranges(range(len(paths)), size):
            work = partial(fill, buffer, rows.start)
            for finished in pool.map(work, _ranges(rows, _FILES_A_TASK)):
                advance(finished)
                pace(finished)
            readable = [row not in unreadable for row in rows]
            pixels = buffer[: len(rows)]
            yield torch.from_numpy(pixels if all(readable) else pixels[readable]).movedim(3, 1)

    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        track(progress, "Reading images", len(paths)) as advance,
    ):
        images = collect(chunks(), len(paths))
    metadata = np.delete(metadata, list(unreadable))
    return Decoded(images, metadata, image_format, dict(sorted(unreadable.items())))


def file_id(path: Path) -> int:
    """Hash the file's bytes, which no name, label or way of decoding changes."""
    with path.open("rb", buffering=0) as file:
        digest = hashlib.sha256()
        while chunk := file.read(2**20):
            digest.update(chunk)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def _ranges(whole: range, size: int) -> Iterator[range]:
    return (whole[start : start + size] for start in range(0, len(whole), size))

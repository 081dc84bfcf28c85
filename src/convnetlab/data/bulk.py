"""Decoding many files into one tensor, in threads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from convnetlab import progress
from convnetlab.data.decode import Picture, UnreadableImageError, decode
from convnetlab.data.depth import ValueRange, shared_range
from convnetlab.data.imageset import ImageFormat, Resize, gather
from convnetlab.device import free_host_bytes
from convnetlab.errors import InputError

DEFAULT_SIDE = 224
_FILES_A_TASK = 16


@dataclass(frozen=True)
class Decoded:
    images: torch.Tensor
    """The readable images, in order."""
    format: ImageFormat
    unreadable: dict[int, str]
    """For the position of each other file, the reason."""


def choose_format(paths: Sequence[Path], side: int | None, resize: Resize) -> ImageFormat:
    """Small images of one size keep it. Others become squares of their typical size, up to 224."""
    if side:
        return ImageFormat(height=side, width=side, resize=resize)
    sizes = []
    for path in paths[:: max(1, len(paths) // 200)]:
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
            sizes.append(image.size)
    typical = round(median(sqrt(width * height) for width, height in sizes)) if sizes else 1
    if len(set(sizes)) == 1 and typical <= DEFAULT_SIDE:
        return ImageFormat(height=sizes[0][1], width=sizes[0][0], resize=resize)
    return choose_format(paths, min(typical, DEFAULT_SIDE), resize)


def decode_all(paths: Sequence[Path], image_format: ImageFormat, *, adapt: bool) -> Decoded:
    """Decode the files to one format.

    With `adapt`, the files themselves settle the number of channels and the range of deep values.
    """
    shape = (len(paths), *image_format.size, image_format.channels)
    _check_memory(shape)
    pixels = np.empty(shape, np.uint8)
    coloured = np.zeros(len(paths), bool)
    unreadable: dict[int, str] = {}
    deep: dict[int, Picture] = {}

    def fill(rows: range) -> int:
        for row in rows:
            try:
                picture = decode(paths[row], image_format)
            except UnreadableImageError as error:
                unreadable[row] = error.reason
                continue
            coloured[row] = picture.values.shape[2] == 3
            if adapt and picture.extrema:
                deep[row] = picture
            else:
                pixels[row] = picture.as_bytes(image_format.value_range)
        return len(rows)

    every = range(len(paths))
    tasks = (every[start : start + _FILES_A_TASK] for start in every[::_FILES_A_TASK])
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        progress.bar("Reading images", len(paths)) as advance,
    ):
        for finished in pool.map(fill, tasks):
            advance(finished)

    if adapt:
        learned = {"channels": 3 if coloured.any() else 1, "value_range": _range_of(deep)}
        image_format = image_format.model_copy(update=learned)
        for row, picture in deep.items():
            pixels[row] = picture.as_bytes(image_format.value_range)
    images = torch.from_numpy(pixels)[..., : image_format.channels].contiguous().permute(0, 3, 1, 2)
    if unreadable:
        readable = [row for row in every if row not in unreadable]
        images = gather(images, torch.tensor(readable, dtype=torch.int64))
    return Decoded(images, image_format, dict(sorted(unreadable.items())))


def _range_of(deep: dict[int, Picture]) -> ValueRange | None:
    values = [value for picture in deep.values() for value in picture.extrema or ()]
    integers = all(picture.integers for picture in deep.values())
    return shared_range(min(values), max(values), integers=integers) if values else None


def _check_memory(shape: tuple[int, ...]) -> None:
    needed, free = 2 * np.prod(shape, dtype=float), free_host_bytes()  # splitting makes a copy
    if needed > free:
        raise InputError(
            f"{shape[0]:,} images of {shape[1]}×{shape[2]} need {needed / 1e9:.1f} GB of memory, "
            f"and {free / 1e9:.1f} GB is free. Read them smaller with --image-size."
        )

"""Decoders of a listing's files or array, behind one interface."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.decoding.arrays import array_to_bytes, value_range_of
from convnetlab.data.decoding.bulk import (
    DEFAULT_SIDE,
    METADATA_DTYPE,
    CachedImages,
    Decoded,
    choose_format,
    decode_all,
    needed_format,
)
from convnetlab.data.decoding.value_range import ValueRange
from convnetlab.data.grouping.sketches import SIDE, SMALLEST_SIDE, miniatures
from convnetlab.data.image_cache import ImageCache, SplitImages
from convnetlab.data.image_format import MAX_SIDE, ImageFormat, Resize
from convnetlab.data.image_set import hash_pixels, hash_rows
from convnetlab.utils.deadline import Deadline, Pace
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, size_of
from convnetlab.utils.progress import ProgressCallback, track

_FILES_AT_ONCE = 1024


class Decoder(Protocol):
    """The interface through which loading gets a listing's pixels."""

    def decode(self, training: NDArray[np.bool_]) -> Decoded:
        """Decode all readable images, in the format that suits the `training` rows."""

    def miniatures(self) -> Tensor | None:
        """Make miniatures from the default format, or return None if that is the one in use."""


class FileDecoder:
    def __init__(
        self,
        source: Path,
        paths: Sequence[Path],
        side: int | None,
        resize: Resize,
        largest_side: int,
        cached: CachedImages | None,
        progress: ProgressCallback,
        deadline: Deadline,
    ) -> None:
        self._progress, self._deadline = progress, deadline
        self._source, self._paths, self._cached = source, paths, cached
        self._side, self._resize, self._largest_side = side, resize, largest_side
        self._last: Decoded | None = None

    def decode(self, training: NDArray[np.bool_]) -> Decoded:
        if self._last is None:
            self._training_paths = list(compress(self._paths, training))
            guess, cached = (
                choose_format(self._training_paths, self._side, self._resize, self._largest_side),
                self._cached,
            )
            if cached and cached.decoded.format.size == guess.size:
                guess = cached.decoded.format
            self._last = self._decode_as(guess)
        metadata = self._last.metadata[np.delete(training, list(self._last.unreadable))]
        if (needed := needed_format(self._last.format, metadata)) != self._last.format:
            self._last = _check_same_files(self._decode_as(needed), self._last)
        return self._last

    def miniatures(self) -> Tensor | None:
        assert self._last
        default_format = self._last.format
        if (self._side, self._resize, self._largest_side) != (None, "stretch", DEFAULT_SIDE):
            height, width = choose_format(self._training_paths, None, "stretch").size
            default_format = default_format.model_copy(
                update={"height": height, "width": width, "resize": "stretch"}
            )
        if default_format == self._last.format or not len(self._last.images):
            return None
        paths = [path for row, path in enumerate(self._paths) if row not in self._last.unreadable]
        return _cached_miniatures(
            self._source, paths, default_format, self._progress, self._deadline
        )

    def _decode_as(self, image_format: ImageFormat) -> Decoded:
        return decode_all(self._paths, image_format, self._cached, self._progress, self._deadline)


class ArrayDecoder:
    def __init__(self, array: NDArray[Any], side: int | None) -> None:
        self._array, self._size = array, (side, side) if side else None
        self._last: tuple[ValueRange, Decoded] | None = None

    def decode(self, training: NDArray[np.bool_]) -> Decoded:
        value_range = value_range_of(self._array, training)
        if self._last is None or self._last[0] != value_range:
            self._last = value_range, decode_array(self._array, value_range, self._size, adapt=True)
        return self._last[1]

    def miniatures(self) -> Tensor | None:
        assert self._last
        if not self._size:
            return None
        return miniatures(array_to_bytes(self._array, self._last[0], adapt=True)[0])


def miniatures_for_scoring(
    source: Sequence[Path] | NDArray[Any], decoded: Decoded, progress: ProgressCallback
) -> Tensor | None:
    """Make miniatures of the whole images if a model's format shows less of them, or else None."""
    own = decoded.format
    if own.resize == "stretch" and not own.centre_crop and min(own.size) >= SMALLEST_SIDE:
        return None
    if isinstance(source, np.ndarray):
        return miniatures(array_to_bytes(source, own.value_range, adapt=False)[0])
    paths = [path for row, path in enumerate(source) if row not in decoded.unreadable]
    height, width = (min(2 * SIDE, side) for side in choose_format(paths, None, "stretch").size)
    whole = {"height": height, "width": width, "resize": "stretch", "centre_crop": None}
    return miniatures(_decode_readable(paths, own.model_copy(update=whole), progress))


def decode_array(
    array: NDArray[Any], value_range: ValueRange | None, size: Size | None, *, adapt: bool
) -> Decoded:
    """Convert an array (N, H, W, C) to bytes, and compute its format and ids."""
    images, value_range = array_to_bytes(array, value_range, size, adapt=adapt)
    if max(images.shape[2:]) > MAX_SIDE:
        raise InputError(f"The images have sides above {MAX_SIDE} pixels. Set --image-size.")
    shape = dict(zip(("channels", "height", "width"), images.shape[1:], strict=True))
    image_format = ImageFormat.model_validate(
        {**shape, "value_range": value_range, "whole_files": True}
    )
    metadata = np.zeros(len(images), METADATA_DTYPE)
    pixel_hashes = hash_pixels(images)
    # Bytes and floats from 0 to 1 are two forms of one image. Any other scale depends on the rest.
    if value_range:
        metadata["id"] = hash_rows(array).numpy()
    elif size_of(images) != array.shape[1:3]:
        metadata["id"] = hash_pixels(array_to_bytes(array, None, adapt=adapt)[0]).numpy()
    else:
        metadata["id"] = pixel_hashes.numpy()
    metadata["taken"] = np.nan
    return Decoded(images, metadata, image_format, {}, pixel_hashes)


def _check_same_files(again: Decoded, before: Decoded) -> Decoded:
    if again.unreadable.keys() != before.unreadable.keys():
        raise InputError("Some files changed while they were being read. Try again.")
    return again


def _decode_readable(
    paths: Sequence[Path], image_format: ImageFormat, progress: ProgressCallback = None
) -> Tensor:
    """Decode files that have just proved readable."""
    decoded = decode_all(paths, image_format, progress=progress)
    return _check_same_files(decoded, replace(decoded, unreadable={})).images


def _cached_miniatures(
    source: Path,
    paths: Sequence[Path],
    default_format: ImageFormat,
    progress: ProgressCallback,
    deadline: Deadline,
) -> Tensor:
    """Decode the files in the default format once more, and keep only their miniatures."""
    cache = ImageCache(source, ("miniatures", default_format), paths, None)
    if cache.current:
        return cache.current.decoded.images
    cached_rows, pace = cache.reusable.rows if cache.reusable else {}, Pace(deadline, len(paths))

    def parts() -> Iterator[Tensor]:
        for rows in torch.arange(len(paths)).split(_FILES_AT_ONCE):
            is_new = torch.tensor([row not in cached_rows for row in rows.tolist()])
            part = torch.zeros(len(rows), small.channels, *small.size, dtype=torch.uint8)
            if cache.reusable:
                old = [cached_rows[row] for row in rows[~is_new].tolist()]
                part[~is_new] = cache.reusable.decoded.images[old]
            if is_new.any():
                new = _decode_readable(
                    [paths[row] for row in rows[is_new].tolist()], default_format
                )
                part[is_new] = miniatures(new)
            advance(len(rows))
            pace(len(rows))
            yield part

    height, width = (min(SIDE, side) for side in default_format.size)
    small = default_format.model_copy(update={"height": height, "width": width})
    with track(progress, "Looking for copies", len(paths)) as advance:
        images = collect(parts(), len(paths))
    decoded = Decoded(images, np.zeros(len(paths), METADATA_DTYPE), small, {})
    columns = {"pixel_hashes": hash_pixels(images)}
    cache.store(SplitImages(decoded, [], torch.arange(len(paths)), columns), chunks(images))
    return images

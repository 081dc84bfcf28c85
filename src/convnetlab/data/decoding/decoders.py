"""The pixels of a listing, from its files or its array, behind one interface."""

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
from convnetlab.data.decoding.bulk import (
    TRAITS,
    Decoded,
    Known,
    choose_format,
    decode_all,
    needed_format,
)
from convnetlab.data.decoding.value_range import ValueRange
from convnetlab.data.grouping.sketches import SIDE, SMALLEST_SIDE, miniatures
from convnetlab.data.image_cache import Arranged, ImageCache
from convnetlab.data.image_format import MAX_SIDE, ImageFormat, Resize
from convnetlab.data.image_set import hash_pixels, hash_rows
from convnetlab.data.readers.arrays import array_to_bytes, value_range_of
from convnetlab.utils.deadline import Deadline, Pace
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, size_of
from convnetlab.utils.progress import ProgressCallback, track

_FILES_AT_ONCE = 1024


class Decoder(Protocol):
    def decode(self, training: NDArray[np.bool_]) -> Decoded:
        """All readable images, in the format that suits those of the listing's marked rows."""

    def miniatures(self) -> Tensor | None:
        """Miniatures of them as they are usually decoded, if another way was asked for."""


class FileDecoder:
    def __init__(
        self,
        source: Path,
        paths: Sequence[Path],
        side: int | None,
        resize: Resize,
        known: Known | None,
        progress: ProgressCallback,
        deadline: Deadline,
    ) -> None:
        self._progress, self._deadline = progress, deadline
        self._source, self._paths, self._known = source, paths, known
        self._side, self._resize = side, resize
        self._last: Decoded | None = None

    def decode(self, training: NDArray[np.bool_]) -> Decoded:
        if self._last is None:
            self._examples = list(compress(self._paths, training))
            guess, known = choose_format(self._examples, self._side, self._resize), self._known
            if known and known.decoded.format.size == guess.size:
                guess = known.decoded.format
            self._last = self._decode_as(guess)
        traits = self._last.traits[np.delete(training, list(self._last.unreadable))]
        if (needed := needed_format(self._last.format, traits)) != self._last.format:
            self._last = _same_files(self._decode_as(needed), self._last)
        return self._last

    def miniatures(self) -> Tensor | None:
        assert self._last
        usual = self._last.format
        if (self._side, self._resize) != (None, "stretch"):
            height, width = choose_format(self._examples, None, "stretch").size
            usual = usual.model_copy(update={"height": height, "width": width, "resize": "stretch"})
        if usual == self._last.format or not len(self._last.images):
            return None
        paths = [path for row, path in enumerate(self._paths) if row not in self._last.unreadable]
        return _cached_miniatures(self._source, paths, usual, self._progress, self._deadline)

    def _decode_as(self, image_format: ImageFormat) -> Decoded:
        return decode_all(self._paths, image_format, self._known, self._progress, self._deadline)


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
    """Miniatures of the whole images, if a model's format shows less of them."""
    own = decoded.format
    if own.resize == "stretch" and not own.centre_crop and min(own.size) >= SMALLEST_SIDE:
        return None
    if isinstance(source, np.ndarray):
        return miniatures(array_to_bytes(source, own.value_range, adapt=False)[0])
    paths = [path for row, path in enumerate(source) if row not in decoded.unreadable]
    height, width = (min(2 * SIDE, side) for side in choose_format(paths, None, "stretch").size)
    whole = {"height": height, "width": width, "resize": "stretch", "centre_crop": None}
    return miniatures(_every_file(paths, own.model_copy(update=whole), progress))


def decode_array(
    array: NDArray[Any], value_range: ValueRange | None, size: Size | None, *, adapt: bool
) -> Decoded:
    images, value_range = array_to_bytes(array, value_range, size, adapt=adapt)
    if max(images.shape[2:]) > MAX_SIDE:
        raise InputError(f"The images have sides above {MAX_SIDE} pixels. Set --image-size.")
    shape = dict(zip(("channels", "height", "width"), images.shape[1:], strict=True))
    image_format = ImageFormat.model_validate(
        {**shape, "value_range": value_range, "whole_files": True}
    )
    traits = np.zeros(len(images), TRAITS)
    pixel_hashes = hash_pixels(images)
    # Bytes and floats from 0 to 1 are two forms of one image. Any other scale depends on the rest.
    if value_range:
        traits["id"] = hash_rows(array).numpy()
    elif size_of(images) != array.shape[1:3]:
        traits["id"] = hash_pixels(array_to_bytes(array, None, adapt=adapt)[0]).numpy()
    else:
        traits["id"] = pixel_hashes.numpy()
    traits["taken"] = np.nan
    return Decoded(images, traits, image_format, {}, pixel_hashes)


def _same_files(again: Decoded, before: Decoded) -> Decoded:
    if again.unreadable.keys() != before.unreadable.keys():
        raise InputError("Some files changed while they were being read. Try again.")
    return again


def _every_file(
    paths: Sequence[Path], image_format: ImageFormat, progress: ProgressCallback = None
) -> Tensor:
    """Decode files that have just proved readable."""
    decoded = decode_all(paths, image_format, progress=progress)
    return _same_files(decoded, replace(decoded, unreadable={})).images


def _cached_miniatures(
    source: Path,
    paths: Sequence[Path],
    usual: ImageFormat,
    progress: ProgressCallback,
    deadline: Deadline,
) -> Tensor:
    """Decode the files in the usual format once more, and keep only their miniatures."""
    cache = ImageCache(source, ("miniatures", usual), paths, None)
    if cache.current:
        return cache.current.decoded.images
    known, pace = cache.known.rows if cache.known else {}, Pace(deadline, len(paths))

    def parts() -> Iterator[Tensor]:
        for rows in torch.arange(len(paths)).split(_FILES_AT_ONCE):
            is_new = torch.tensor([row not in known for row in rows.tolist()])
            part = torch.zeros(len(rows), small.channels, *small.size, dtype=torch.uint8)
            if cache.known:
                old = [known[row] for row in rows[~is_new].tolist()]
                part[~is_new] = cache.known.decoded.images[old]
            if is_new.any():
                new = _every_file([paths[row] for row in rows[is_new].tolist()], usual)
                part[is_new] = miniatures(new)
            advance(len(rows))
            pace(len(rows))
            yield part

    height, width = (min(SIDE, side) for side in usual.size)
    small = usual.model_copy(update={"height": height, "width": width})
    with track(progress, "Looking for copies", len(paths)) as advance:
        images = collect(parts(), len(paths))
    decoded = Decoded(images, np.zeros(len(paths), TRAITS), small, {})
    columns = {"pixel_hashes": hash_pixels(images)}
    cache.keep(Arranged(decoded, [], torch.arange(len(paths)), columns), chunks(images))
    return images

"""Converting arrays of images, of any numeric type, to uint8 pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.decoding.outliers import trimmed_extrema
from convnetlab.data.decoding.value_range import ValueRange, rounded_range, shared_range, to_bytes
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, resize

_UNIT: ValueRange = (0, 1)
_BYTES: ValueRange = (0, 255)


def value_range_of(array: NDArray[Any], rows: Sequence[int] | NDArray[Any]) -> ValueRange:
    """Choose the values of black and white for the images at these rows, ignoring outliers."""
    if array.dtype == np.uint8:
        return _BYTES
    lows, highs = _extrema(array)
    low, high = trimmed_extrema(lows[rows], highs[rows])
    usual = _usual_range(low, high, least_white=32)
    return usual or rounded_range(low, high, integers=array.dtype.kind != "f")


def array_to_bytes(
    array: NDArray[Any], value_range: ValueRange | None, size: Size | None = None, *, adapt: bool
) -> tuple[torch.Tensor, ValueRange | None]:
    """Convert to uint8 (N, C, H, W). Also return the range to store: None for 0-1 and 0-255.

    With `adapt`, these are a model's own images, and by default all of them settle its range.
    """
    scale = _BYTES
    if adapt and not value_range:
        value_range = value_range_of(array, range(len(array)))
    if array.dtype != np.uint8:
        lows, highs = _extrema(array)
        low, high = float(lows.min()), float(highs.max())
        own = _usual_range(low, high) or shared_range(low, high, integers=array.dtype.kind != "f")
        scale = value_range or own

    def convert(part: NDArray[Any]) -> torch.Tensor:
        part = part if part.dtype == np.uint8 else to_bytes(part, scale)
        images = torch.from_numpy(np.array(part, order="C")).permute(0, 3, 1, 2)
        return resize(images, size) if size else images

    is_usual = scale in {_UNIT, _BYTES}
    return collect(map(convert, chunks(array)), len(array)), None if is_usual else scale


def _extrema(array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the least and the greatest value of each image."""
    lows, highs = array.min((1, 2, 3)), array.max((1, 2, 3))
    if not np.isfinite([lows, highs]).all():
        raise InputError("The images hold NaN or infinite values. Replace them first.")
    return lows, highs


def _usual_range(low: float, high: float, least_white: float = 0) -> ValueRange | None:
    if -0.1 * high <= low and high <= 1.1:  # resampling overshoots a little
        return _UNIT
    return _BYTES if low >= 0 and least_white <= high <= 255 else None

"""Scaling images of more than 8 bits to bytes."""

from math import ceil, floor, log2

import numpy as np
from numpy.typing import NDArray

ValueRange = tuple[float, float]

SENSOR_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))


def nominal_range(low: float, high: float, *, integers: bool) -> ValueRange:
    """Infer black and white from values between `low` and `high`.

    A 16-bit file often holds a 12-bit sensor's values, so the depth is read from the values.
    """
    whites = SENSOR_WHITES if integers else (1, 255)
    fitting = [white for white in whites if low >= 0 and high <= white]
    return (0, fitting[0]) if fitting else (low, high if high > low else low + 1)


def shared_range(low: float, high: float, *, integers: bool) -> ValueRange:
    """Choose one range for a data set, narrowed if 8 bits would flatten its values."""
    black, white = nominal_range(low, high, integers=integers)
    span = high - low
    if 0 < span < (white - black) / 8:
        return max(black, low - span / 4), min(white, high + span / 4)
    return black, white


def rounded_range(low: float, high: float, *, integers: bool) -> ValueRange:
    """Round `shared_range` outward to a coarse grid, so that a few images do not change it."""
    black, white = shared_range(low, high, integers=integers)
    step = 2.0 ** floor(log2(((high - low) or 1) / 3))
    rounded = floor(black / step) * step, ceil(white / step) * step
    nominal = nominal_range(low, high, integers=integers)
    if nominal[0] == 0 and nominal[1] in {1, *SENSOR_WHITES}:
        return rounded[0], min(rounded[1], nominal[1])
    return rounded


def to_bytes(values: NDArray[np.generic], value_range: ValueRange) -> NDArray[np.uint8]:
    """Scale `value_range` to 0-255, round and clip."""
    black, white = value_range
    scaled = values.astype(np.float32)
    scaled -= black
    scaled *= 255 / (white - black)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)

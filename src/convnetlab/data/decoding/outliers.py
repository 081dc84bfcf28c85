"""Statistics over images that are robust to a few outliers."""

from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convnetlab.data.decoding.value_range import ValueRange

_FLATTENING = 32  # a range that many times as wide leaves the others eight grey levels


def most_outliers(count: int) -> int:
    """Return how many of `count` images may be outliers: 1 of 3, 2 of 64, 25 of 10,000.

    It grows slowly, so that a rare class of a large set still has a say.
    """
    return max(1, isqrt(count) // 4) if count > 2 else 0


def is_common(flags: NDArray[np.bool_]) -> bool:
    """Test whether more flags are set than outliers could explain."""
    return int(flags.sum()) > most_outliers(len(flags))


def trimmed_extrema(lows: NDArray[Any], highs: NDArray[Any]) -> ValueRange:
    """Return the least and greatest value, ignoring the most extreme images.

    Up to a tenth of the images count as outliers if their range would flatten all the others.
    """
    lows, highs = np.sort(lows).astype(float), np.sort(highs).astype(float)[::-1]
    few = most_outliers(len(lows))
    tenth = max(few, len(lows) // 10)
    flattens = 0 < _FLATTENING * (highs[tenth] - lows[tenth]) < highs[few] - lows[few]
    trimmed = tenth if flattens else few
    return float(lows[trimmed]), float(highs[trimmed])

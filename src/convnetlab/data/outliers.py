"""Statistics over images that a few odd ones cannot move."""

from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convnetlab.data.depth import ValueRange


def most_outliers(count: int) -> int:
    """How many of so many images may be odd: 1 of 3, 2 of 64, 25 of 10,000.

    It grows slowly, so that a rare class of a large set still has a say.
    """
    return max(1, isqrt(count) // 4) if count > 2 else 0


def is_common(flags: NDArray[np.bool_]) -> bool:
    """Whether it holds for more images than could be outliers."""
    return int(flags.sum()) > most_outliers(len(flags))


def trimmed_extrema(lows: NDArray[Any], highs: NDArray[Any]) -> ValueRange:
    """The least and greatest value, without the images that reach farthest."""
    trimmed = most_outliers(len(lows))
    return float(np.sort(lows)[trimmed]), float(np.sort(highs)[-1 - trimmed])

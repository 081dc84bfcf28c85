"""Confidence intervals."""

from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion. It holds up near 0 and 1 and for few trials."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    margin = z * sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    low = 0.0 if successes == 0 else centre - margin
    high = 1.0 if successes == trials else centre + margin
    return low, high


def accuracy_interval(right: ArrayLike, groups: ArrayLike | None = None) -> tuple[float, float]:
    """A 95% interval for the share of images that are right, where they may come in groups.

    It is Wilson's, for the number of independent images that would say as much (Kish's design
    effect). That lies between the number of groups and the number of images.
    """
    hits = np.asarray(right, float)
    count, share = len(hits), float(hits.mean())
    members = _numbered(groups, count)
    sizes = np.bincount(members)
    if len(sizes) == count:
        return wilson_interval(float(hits.sum()), count)
    size = float(sizes @ sizes) / count  # that of a random image's group
    spread = np.square(np.bincount(members, hits - share)).sum() * count / max(count - size, 1)
    # Few mistakes say little of how they cluster, so half a group that fails whole is assumed.
    effect = (spread + size**2 / 2) / (count * share * (1 - share) + size / 2)
    effective = max(count - size + 1, size) / min(max(effect, 1), size)  # estimating costs a group
    return wilson_interval(share * effective, effective)


def group_means(values: ArrayLike, groups: ArrayLike | None) -> NDArray[np.float64]:
    """Replace the last axis, of images, by one of groups with the same mean and its true noise.

    Each group counts by its size (the linearised ratio estimator).
    """
    table = np.asarray(values, float)
    members = _numbered(groups, table.shape[-1])
    mean, count = table.mean(-1, keepdims=True), members.max() + 1
    sums = np.apply_along_axis(lambda row: np.bincount(members, row), -1, table - mean)
    return mean + sums * count / len(members)


def _numbered(groups: ArrayLike | None, count: int) -> NDArray[np.intp]:
    return np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]

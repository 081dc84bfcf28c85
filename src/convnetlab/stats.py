"""Confidence intervals."""

from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion. It holds up near 0 and 1 and for few trials."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    margin = z * sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    low = 0.0 if successes == 0 else centre - margin
    high = 1.0 if successes == trials else centre + margin
    return low, high


def effect_interval(differences: ArrayLike, comparisons: int = 1) -> tuple[float, float]:
    """An interval for the mean of paired differences in correctness, (seeds, test images).

    Seeds and images are both samples, so this is a two-way random-effects analysis, with
    Satterthwaite's degrees of freedom. Bonferroni's correction makes all of `comparisons`
    intervals hold together with 95% confidence. One seed says nothing of seed noise.
    """
    from scipy.special import stdtrit

    table = np.asarray(differences, float)
    seeds, images = table.shape
    if seeds < 2 or images < 2:
        return -1.0, 1.0
    mean, by_seed, by_image = table.mean(), table.mean(1), table.mean(0)
    residuals = table - by_seed[:, None] - by_image + mean
    noise = np.square(residuals).sum() / ((seeds - 1) * (images - 1)) / table.size
    from_seeds = max(by_seed.var(ddof=1) / seeds, noise)
    # The last term is one disagreement's worth: seeing none does not show that there is none.
    from_images = max(by_image.var(ddof=1) / images - noise, 0) + 1 / images**2
    variance = from_seeds + from_images
    freedom = variance**2 / (from_seeds**2 / (seeds - 1) + from_images**2 / (images - 1))
    margin = stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * comparisons)) * sqrt(variance)
    return max(-1.0, float(mean - margin)), min(1.0, float(mean + margin))

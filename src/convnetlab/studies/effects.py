"""Effects and their intervals, from paired differences in correctness.

Seeds and test images (or their groups) are both samples, so each variance comes from a two-way
random-effects analysis. The intervals hold together over all variants, and over every number of
seeds at which the study might have stopped.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convnetlab.utils.stats import CONFIDENCE, group_means

Array = NDArray[np.float64]

_MOST_BORROWED = 8  # degrees of freedom. Simulations with unequal variances lose coverage beyond.
_DRAWS = 20_000
_MOST_SIMULATED = 100  # variants. With more, Bonferroni's correction serves.


class Effect(NamedTuple):
    mean: float
    margin: float
    """Half of the interval's width."""
    seeds: int
    seed_variance: float
    """Of one seed's mean difference. More seeds average it away."""
    image_variance: float
    """What the finite test set adds, whatever the number of seeds."""
    critical: float
    """The multiple of the standard error that the margin would be if that were known exactly."""

    @property
    def interval(self) -> tuple[float, float]:
        return max(-1.0, self.mean - self.margin), min(1.0, self.mean + self.margin)

    def seeds_for(self, margin: float) -> float:
        """Estimate the seeds that would give this margin. It is infinite if no number would."""
        # More seeds bring the multiple of the standard error part of the way down to `critical`.
        now = self.margin / sqrt(self.image_variance + self.seed_variance / self.seeds)
        allowed = (2 * margin / (now + self.critical)) ** 2 - self.image_variance
        return max(self.seeds + 1, self.seed_variance / allowed) if allowed > 0 else inf


class _Components(NamedTuple):
    seeds: int
    between_seeds: float
    """The observed variance of the seeds' means."""
    floor: float
    """The part of it that each image's own luck explains, which is known far more exactly."""
    between_images: float


def estimate_effects(
    differences: Sequence[ArrayLike], groups: ArrayLike | None = None, looks: Sequence[int] = ()
) -> list[Effect]:
    """Estimate each variant's effect from its differences to the baseline, (seeds, images).

    `looks` are the numbers of seeds at which a variant could stop, if that was not fixed before.
    One seed, or one group, rules nothing out.
    """
    from scipy.special import ndtr, stdtrit

    tables = [group_means(table, groups) for table in differences]
    if not tables or min(min(table.shape) for table in tables) < 2:
        return [Effect(float(table.mean()), 2, len(table), inf, inf, inf) for table in tables]
    parts, images = [_components(table) for table in tables], tables[0].shape[1]
    variances, freedoms = zip(*_shared_seed_variances(parts), strict=True)
    critical = _critical_value(tables, variances, [part.between_images for part in parts], looks)
    effects = []
    for table, part, variance, seed_freedom in zip(tables, parts, variances, freedoms, strict=True):
        from_seeds, from_images = variance / part.seeds, part.between_images
        total = from_seeds + from_images
        # Satterthwaite's degrees of freedom
        freedom = total**2 / (from_seeds**2 / seed_freedom + from_images**2 / (images - 1))
        margin = float(stdtrit(freedom, ndtr(critical))) * sqrt(total)
        effects.append(
            Effect(float(table.mean()), margin, part.seeds, variance, from_images, critical)
        )
    return effects


def _components(table: Array) -> _Components:
    seeds, images = table.shape
    by_seed, by_image = table.mean(1), table.mean(0)
    residuals = table - by_seed[:, None] - by_image + table.mean()
    floor = np.square(residuals).sum() / ((seeds - 1) * (images - 1)) / images
    # At least one disagreement's worth: seeing none does not show that there is none.
    observed = max(by_image.var(ddof=1) / images, 1 / images**2)
    between_images = max(observed - floor / seeds, 0)
    return _Components(seeds, float(by_seed.var(ddof=1)), float(floor), float(between_images))


def _shared_seed_variances(parts: Sequence[_Components]) -> list[tuple[float, float]]:
    """Give each variant a variance between seeds, and its degrees of freedom.

    A few seeds say little of a variance, but variants tend to exceed their floors by a like
    factor. So each borrows degrees of freedom from the others, unless its own seeds scatter far
    more than theirs. Borrowing may raise a variance, and never lowers one.
    """
    from scipy.special import chdtri

    noisy = [part for part in parts if part.floor > 1e-15]
    # A median, so that one unstable variant does not widen all; divided by that of χ² / freedom.
    ratios = [p.between_seeds / p.floor * (p.seeds - 1) / chdtri(p.seeds - 1, 0.5) for p in noisy]
    usual_ratio = max(1.0, float(np.median(ratios))) if ratios else 1.0
    found = []
    for part in parts:
        own, usual = max(part.between_seeds, part.floor), usual_ratio * part.floor
        borrowed = (
            min(_MOST_BORROWED, max(len(noisy) - 1, 0)) * min(1, 2 * usual / (own + 1e-30)) ** 2
        )
        freedom = part.seeds - 1 + borrowed
        found.append((max(own, own + (usual - own) * borrowed / freedom), freedom))
    return found


def _critical_value(
    tables: Sequence[Array],
    seed_variances: Sequence[float],
    image_variances: Sequence[float],
    looks: Sequence[int],
) -> float:
    """Find the z that no variant's error exceeds at any look, with 95% probability.

    As in Dunnett's test, variants are correlated by their shared baseline. Looks are correlated
    by their shared seeds and test images. The errors are simulated with those correlations.
    """
    count, normal = len(tables), NormalDist()
    single = normal.inv_cdf((1 + CONFIDENCE) / 2)
    bonferroni = normal.inv_cdf(1 - (1 - CONFIDENCE) / (2 * count * max(1, len(looks))))
    if count > _MOST_SIMULATED:
        return bonferroni
    shared = min(map(len, tables))
    by_image = np.stack([table[:shared].mean(0) - table[:shared].mean() for table in tables])
    directions = by_image / (np.linalg.norm(by_image, axis=1, keepdims=True) + 1e-30)
    correlations = directions @ directions.T
    np.fill_diagonal(correlations, 1)
    values, vectors = np.linalg.eigh(correlations)
    root, rng = (vectors * np.sqrt(values.clip(0))) @ vectors.T, np.random.default_rng(0)

    def draw(variances: ArrayLike) -> Array:
        return rng.standard_normal((_DRAWS, count)) @ root * np.sqrt(variances)

    of_seeds, of_images = np.array(seed_variances), np.array(image_variances)
    image_errors, seed_sums, worst = draw(of_images), np.zeros((_DRAWS, count)), np.zeros(_DRAWS)
    for before, seeds in pairwise([0, *(looks or [shared])]):
        seed_sums += draw(of_seeds * (seeds - before))
        errors = (image_errors + seed_sums / seeds) / np.sqrt(of_images + of_seeds / seeds)
        worst = np.maximum(worst, np.abs(errors).max(1))
    return float(np.clip(np.quantile(worst, CONFIDENCE), single, bonferroni))

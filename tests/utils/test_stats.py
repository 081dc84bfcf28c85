"""Simulations in which the truth is known."""

import numpy as np
import pytest

from convnetlab.utils.stats import accuracy_interval, wilson_interval


@pytest.mark.parametrize(("groups", "size"), [(8, 8), (20, 50), (60, 5)])
@pytest.mark.parametrize(("accuracy", "correlation"), [(0.5, 0.99), (0.8, 0.3), (0.95, 0.6)])
def test_an_interval_on_grouped_images_covers_the_truth(groups, size, accuracy, correlation):
    rng, weight, covered = np.random.default_rng(0), 1 / correlation - 1, 0
    for _ in range(400):
        members = np.repeat(range(groups), rng.integers(1, 2 * size, groups))
        chances = rng.beta(accuracy * weight, (1 - accuracy) * weight, groups)
        low, high = accuracy_interval(rng.random(len(members)) < chances[members], members)
        covered += low <= accuracy <= high
    assert 0.92 <= covered / 400 <= 0.995


def test_groups_that_do_not_matter_cost_little_and_groups_that_do_count_once():
    members, rng = np.arange(4000) // 20, np.random.default_rng(0)
    loose, tight = rng.random(4000) < 0.8, (rng.random(200) < 0.8)[members]
    alone = np.ptp(wilson_interval(loose.sum(), 4000))
    assert np.ptp(accuracy_interval(loose, members)) == pytest.approx(alone, rel=0.2)
    once = wilson_interval(tight.sum() / 20, 200)
    assert accuracy_interval(tight, members) == pytest.approx(once, abs=1e-3)

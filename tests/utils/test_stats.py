"""Simulations in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from convnetlab.utils.stats import accuracy_interval, effect_interval, wilson_interval

REPEATS = 600


def differences(rng, seeds, images, seed_noise, image_noise, shift=0.0, variants=1):
    """Paired differences in correctness between each variant and one baseline.

    Images differ in difficulty. Each recipe has its own luck with each image and with each seed.
    """
    skill = 1 + rng.normal(0, 1, images) + rng.normal(0, image_noise, (variants + 1, 1, images))
    skill = skill + rng.normal(0, seed_noise, (variants + 1, seeds, 1))
    skill[1:] += shift
    right = (skill + rng.normal(0, 0.5, skill.shape) > 0).astype(float)
    return right[1:] - right[0]


@pytest.mark.parametrize(
    ("seeds", "images", "seed_noise", "image_noise"),
    [
        (3, 500, 0.1, 0.3),
        (3, 500, 0.3, 0),
        (5, 1000, 0.05, 0.3),
        (5, 100, 0, 1),
        (10, 300, 0.2, 0.5),
    ],
)
def test_without_an_effect_intervals_cover_zero_at_about_the_stated_rate(
    seeds, images, seed_noise, image_noise
):
    rng = np.random.default_rng(0)
    tables = (differences(rng, seeds, images, seed_noise, image_noise)[0] for _ in range(REPEATS))
    covered = np.mean([low <= 0 <= high for low, high in map(effect_interval, tables)])
    assert 0.925 <= covered <= 0.985


def test_many_variants_hold_together():
    rng = np.random.default_rng(0)

    def all_cover(comparisons):
        tables = differences(rng, 5, 300, 0.1, 0.3, variants=12)
        return all(
            low <= 0 <= high for low, high in (effect_interval(t, comparisons) for t in tables)
        )

    assert np.mean([all_cover(12) for _ in range(300)]) >= 0.925
    assert np.mean([all_cover(1) for _ in range(300)]) < 0.85


def test_a_planted_effect_is_found_and_covered():
    rng, spread = np.random.default_rng(0), np.sqrt(1 + 0.3**2 + 0.05**2 + 0.5**2)
    truth = stats.norm.cdf(1.3 / spread) - stats.norm.cdf(1 / spread)
    tables = (differences(rng, 5, 2000, 0.05, 0.3, shift=0.3)[0] for _ in range(200))
    lows, highs = np.transpose([effect_interval(table) for table in tables])
    assert np.mean(lows > 0) > 0.95
    assert np.mean((lows <= truth) & (truth <= highs)) > 0.9


def test_with_seed_noise_alone_it_is_students_interval():
    by_seed = np.array([0.01, 0.03, 0.02, 0.06])
    wanted = stats.ttest_1samp(by_seed, 0).confidence_interval()
    assert effect_interval(np.tile(by_seed[:, None], 100_000)) == pytest.approx(wanted, abs=1e-5)


def test_one_seed_rules_nothing_out():
    assert effect_interval(np.ones((1, 100))) == (-1, 1)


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


def test_an_effect_on_repeated_images_is_as_uncertain_as_on_one_of_each():
    differences = np.random.default_rng(0).integers(-1, 2, (5, 30))
    repeated = effect_interval(differences.repeat(20, 1), groups=np.arange(600) // 20)
    assert repeated == pytest.approx(effect_interval(differences))

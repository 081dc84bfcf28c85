"""Simulations in which the truth is known, with the study's own rule for stopping."""

import re

import numpy as np
import pytest
from scipy import stats

from convnetlab.studies import effects
from convnetlab.studies.effects import Effect, estimate_effects
from convnetlab.studies.stopping import cost_of_settling, looks_up_to, needs_more_seeds, verdict_of

LOOKS = looks_up_to(19)


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(effects, "_DRAWS", 1500)


class World:
    """Nets whose skill on an image is its ease, plus the luck of the recipe, the seed and both.

    Variant 0 is the baseline. The defaults are about those of small LeNets on street numbers.
    """

    def __init__(self, rng, points, seed_noise=0.02, images=2000, group=1):
        self.rng, self.groups = rng, np.arange(images) // group
        self.seed_noise = np.broadcast_to(seed_noise, len(points))
        self.truth = np.array(points) / 100
        spread = np.sqrt(1 + 0.15**2 + 0.7**2 + self.seed_noise**2)
        means = stats.norm.ppf(0.77 + self.truth) * spread
        count = self.groups[-1] + 1
        skill = rng.normal(size=count) + rng.normal(0, 0.15, (len(points), count))
        self.skill = means[:, None] + skill[:, self.groups]

    def runs(self, variant, seeds):
        luck = self.rng.standard_normal((seeds, self.groups[-1] + 1), np.float32)[:, self.groups]
        of_seed = self.rng.normal(0, self.seed_noise[variant], (seeds, 1))
        return (self.skill[variant] + of_seed + 0.7 * luck > 0).astype(float)

    def study(self, variants=None, looks=LOOKS, within=2):
        variants = variants or range(1, len(self.truth))
        base = self.runs(0, looks[-1])
        tables = [self.runs(variant, looks[-1]) - base for variant in variants]
        counts = [looks[0]] * len(tables)
        while True:
            groups = self.groups if len(self.groups) > self.groups[-1] + 1 else None
            found = estimate_effects(
                [t[:n] for t, n in zip(tables, counts, strict=True)], groups, looks
            )
            more = [
                next((look for look in looks if look > n), n)
                if needs_more_seeds(effect, within)
                else n
                for effect, n in zip(found, counts, strict=True)
            ]
            if more == counts:
                return found
            counts = more

    def covers(self, found, variants=None, shrink=1):
        truths = self.truth[variants or slice(1, None)]
        return all(
            abs(e.mean - truth) <= shrink * e.margin for e, truth in zip(found, truths, strict=True)
        )


WORLDS = {
    "one question": {"points": [0, 0]},
    "one noisy question": {"points": [0, 0], "seed_noise": 0.15},
    "many questions": {"points": [0, 0, 0, 0, 1, -1, 2, 5]},
    "an unstable baseline": {"points": [0] * 8, "seed_noise": [0.2] + [0.02] * 7},
    "two unstable variants": {"points": [0] * 8, "seed_noise": [0.02] * 6 + [0.12, 0.4]},
    "all kinds of noise": {"points": [0] * 8, "seed_noise": np.geomspace(0.01, 0.3, 8)},
    "groups": {"points": [0, 0, 0, 3], "group": 3},
}


@pytest.mark.parametrize("name", WORLDS)
def test_all_intervals_hold_together_although_variants_stop_early(name):
    rng = np.random.default_rng(0)
    worlds = (World(rng, images=600, **WORLDS[name]) for _ in range(200))
    studies = [(world, world.study(within=5)) for world in worlds]
    assert np.mean([effect.seeds < LOOKS[-1] for _, found in studies for effect in found]) > 0.05
    assert np.mean([world.covers(found) for world, found in studies]) >= 0.925
    assert np.mean([world.covers(found, shrink=0.4) for world, found in studies]) < 0.925


@pytest.mark.parametrize("seeds", [3, 10])
def test_and_with_a_fixed_number_of_seeds(seeds):
    rng = np.random.default_rng(0)
    worlds = (World(rng, [0] * 4, seed_noise=0.06, images=300) for _ in range(300))
    assert 0.925 <= np.mean([world.covers(world.study(looks=(seeds,))) for world in worlds]) < 1


def test_a_strength_that_other_seeds_and_images_picked_is_covered():
    rng, covered, points = np.random.default_rng(0), [], [0, 0, 0.5, 0, 0.5, 0]
    for _ in range(200):
        validation, test = (World(rng, points, seed_noise=0.1, images=600) for _ in range(2))
        picked = [max(range(1, 6), key=lambda v: validation.runs(v, 2).mean())]
        covered.append(test.covers(test.study(picked), picked))
    assert 0.915 <= np.mean(covered) < 1


def test_two_points_among_twelve_questions_are_found_four_times_in_five():
    rng = np.random.default_rng(0)
    studies = [World(rng, [0, 2] + [0] * 11).study() for _ in range(40)]
    assert np.mean([verdict_of(found[0], 2) == "helps" for found in studies]) >= 0.8
    assert (
        np.mean([verdict_of(e, 2).startswith("no difference") for f in studies for e in f[1:]])
        > 0.7
    )


def test_a_large_loss_is_settled_however_the_seeds_scatter():
    rng = np.random.default_rng(0)
    for _ in range(10):
        found = World(rng, [0, 0, 0, -26], seed_noise=[0.02, 0.02, 0.02, 0.3], images=600).study()
        assert verdict_of(found[-1], 2) == "hurts"


def test_with_seed_noise_alone_it_is_students_interval():
    by_seed = np.array([0.01, 0.03, 0.02, 0.06])
    [effect] = estimate_effects([np.tile(by_seed[:, None], 100_000)])
    assert effect.interval == pytest.approx(
        stats.ttest_1samp(by_seed, 0).confidence_interval(), abs=1e-5
    )


def test_the_correction_is_dunnetts(monkeypatch):
    monkeypatch.setattr(effects, "_DRAWS", 50_000)
    samples = np.random.default_rng(0).normal(size=(10, 2, 4000))
    [first, *_] = estimate_effects(samples[1:] - samples[0])
    assert first.critical == pytest.approx(2.69, abs=0.02)  # from the table, for nine treatments


def test_one_seed_rules_nothing_out():
    assert estimate_effects([np.ones((1, 100))])[0].interval == (-1, 1)


def test_an_effect_on_repeated_images_is_as_uncertain_as_on_one_of_each():
    differences = np.random.default_rng(0).integers(-1, 2, (5, 30))
    [repeated] = estimate_effects([differences.repeat(20, 1)], groups=np.arange(600) // 20)
    assert repeated.interval == pytest.approx(estimate_effects([differences])[0].interval)


@pytest.mark.parametrize(
    ("mean", "margin", "verdict"),
    [
        (3, 2, "helps"),
        (-3, 2, "hurts"),
        (0.5, 1, "no difference within ±2"),
        (1, 0.5, "no difference within ±2"),
        (1, 1.5, "no clear effect"),
    ],
)
def test_verdicts(mean, margin, verdict):
    assert verdict_of(Effect(mean / 100, margin / 100, 4, 0, 0, 3), 2) == verdict


def test_the_cost_of_settling_is_in_seeds_unless_the_test_set_is_too_small():
    # A margin of 1.8 points at z = 3 needs a variance of 0.006².
    seeds_help = Effect(
        0, 3 * np.hypot(0.01, 0.004), 4, seed_variance=0.02**2, image_variance=0.004**2, critical=3
    )
    assert re.search("about 2[01] seeds", cost_of_settling(seeds_help, 2, 1))
    assert "4 times the test images" in cost_of_settling(
        seeds_help._replace(image_variance=0.01**2), 2, 1
    )

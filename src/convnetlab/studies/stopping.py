"""Verdicts, and which variants get more seeds."""

from collections.abc import Mapping
from math import ceil, inf
from typing import Any

from convnetlab.studies.effects import Effect
from convnetlab.studies.timing import in_words

OPEN = "no clear effect"

_LOOKS = (4, 6, 9, 13, 19, 28, 40)
_WORK_A_VARIANT = 2.2e12  # multiply-adds: a minute or so on a laptop
_WORK_AN_IMAGE = 5e5  # what even the smallest net costs, in the same unit
_FEWEST_AT_THE_LIMIT = 9


def no_difference(within: float) -> str:
    """Word the verdict for an effect of at most so many points."""
    return f"no difference within ±{within:g}"


def verdict_of(effect: Effect, within: float) -> str:
    """Judge an effect. `within` is the size, in points, up to which a difference counts as none."""
    low, high = effect.interval
    if -within <= 100 * low and 100 * high <= within:
        return no_difference(within)
    return "helps" if low > 0 else "hurts" if high < 0 else OPEN


def needs_more_seeds(effect: Effect, within: float) -> bool:
    """Say whether a verdict is open, or is vague or borderline in a way that seeds can mend."""
    if effect.image_variance == inf:  # the test set is a single group
        return False
    is_vague = effect.margin > max(0.008 * within, abs(effect.mean) / 4)
    seeds_help = effect.seed_variance / effect.seeds > effect.image_variance / 2
    verdict = verdict_of(effect, within)
    may_prove_none = verdict in {"helps", "hurts"} and 100 * abs(effect.mean) < 0.75 * within
    return verdict == OPEN or (seeds_help and (is_vague or may_prove_none))


def looks_up_to(limit: int) -> tuple[int, ...]:
    """List the numbers of seeds at which a variant is judged, and may stop."""
    return (*(seeds for seeds in _LOOKS if seeds < limit), limit)


def default_limit(cost: Mapping[str, Any]) -> int:
    """Allow more seeds for cheaper runs. It counts work, so that every machine stops alike."""
    affordable = _WORK_A_VARIANT / (cost["passes"] * (cost["multiply_adds"] + _WORK_AN_IMAGE))
    return max(seeds for seeds in _LOOKS if seeds <= max(affordable, _FEWEST_AT_THE_LIMIT))


def cost_of_settling(effect: Effect, within: float, seconds_a_run: float) -> str:
    """Say what an open verdict would take, if the effect is as it has been estimated."""
    if effect.seed_variance == inf:
        return "Settling it takes at least two seeds, and two independent test images."
    # With a tenth to spare, since the estimate will move.
    margin = 0.9 * max(abs(effect.mean), within / 100 - abs(effect.mean))
    seeds = effect.seeds_for(margin)
    if seeds > 10 * max(effect.seeds, _LOOKS[-1]):
        times = max(2, ceil((effect.margin / margin) ** 2))
        return f"Seeds alone will not settle it: that takes about {times} times the test images."
    time_needed = in_words((ceil(seeds) - effect.seeds) * 2 * seconds_a_run)  # the baseline's too
    return f"Settling it takes about {ceil(seeds)} seeds, which is {time_needed} more."

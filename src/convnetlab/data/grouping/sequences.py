"""Bursts and videos: runs of images that follow each other, by name or by time, and are alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import NO_LINKS
from convnetlab.data.grouping.likeness import Likeness, is_beyond_chance
from convnetlab.data.listing import in_natural_order

_LONGEST_PAUSE = 10  # seconds
# For each chance of passing by luck, the share of all pairs that must pass for any to count.
_SHARES_NEEDED = {0.25: 0.75, 0.07: 0.35, 0.02: 0.08}
_MOST_PAIRS = 1000


def links_by_name_order(names: Sequence[str], likeness: Likeness) -> Tensor:
    rows = {name: row for row, name in enumerate(names)}
    order = torch.tensor([rows[name] for name in in_natural_order(names)])
    return _alike(_successors(order, likeness.labels), likeness)


def links_by_time(times: Tensor, likeness: Likeness) -> Tensor:
    """`times` are in seconds, or NaN."""
    order = times.argsort(stable=True)
    pairs = _successors(order[times[order].isfinite()], likeness.labels)
    return _alike(pairs[times[pairs].diff()[:, 0] <= _LONGEST_PAUSE], likeness)


def _successors(order: Tensor, labels: Tensor) -> Tensor:
    """Each row, paired with the next one of its class."""
    order = order[labels[order].argsort(stable=True)]
    pairs = torch.stack([order[:-1], order[1:]], 1)
    return pairs[labels[pairs].diff()[:, 0] == 0]


def _alike(pairs: Tensor, likeness: Likeness) -> Tensor:
    """The pairs that pass the mildest test at which luck explains few of those that pass."""
    everyone = torch.arange(len(likeness.labels))
    chances = likeness.chances(pairs[pairs[:, 0].argsort()[:_MOST_PAIRS]], everyone)
    for chance, share in _SHARES_NEEDED.items():
        passed = int((chances <= chance).sum())
        if passed >= share * len(chances) and is_beyond_chance(passed, len(chances), chance):
            return pairs[likeness.chances(pairs, everyone) <= chance]
    return NO_LINKS

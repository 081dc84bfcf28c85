"""Bursts and videos: runs of images that follow each other, by name or by time, and are alike."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import NO_LINKS
from convnetlab.data.grouping.likeness import Likeness, is_beyond_chance

_LONGEST_PAUSE = 10  # seconds
# For each chance of passing by luck, the share of all pairs that must pass for any to count.
_SHARES_NEEDED = {0.25: 0.75, 0.07: 0.35, 0.02: 0.08}
_MOST_PAIRS = 1000


def links_by_name_order(names: Sequence[str], eligible: Tensor, likeness: Likeness) -> Tensor:
    """Link alike neighbours among the eligible files: within each class, and then across them."""
    rows, labels = eligible.nonzero()[:, 0].tolist(), likeness.labels
    paths = {row: re.sub(r"\d+", lambda n: n[0].zfill(12), names[row]) for row in rows}  # 2 < 10
    by_path = torch.tensor(sorted(rows, key=paths.__getitem__)).long()
    by_file = torch.tensor(sorted(rows, key=lambda row: paths[row].rpartition("/")[2])).long()
    across = torch.stack([by_file[:-1], by_file[1:]], 1)
    across = across[labels[across].diff()[:, 0] != 0]
    return torch.cat([_alike(_successors(by_path, labels), likeness), _alike(across, likeness)])


def links_by_time(times: Tensor, likeness: Likeness) -> Tensor:
    """Link alike images of a class that were taken moments apart. `times` are seconds or NaN."""
    order = times.argsort(stable=True)
    pairs = _successors(order[times[order].isfinite()], likeness.labels)
    return _alike(pairs[times[pairs].diff()[:, 0] <= _LONGEST_PAUSE], likeness)


def _successors(order: Tensor, labels: Tensor) -> Tensor:
    """Pair each row with the next one of its class."""
    order = order[labels[order].argsort(stable=True)]
    pairs = torch.stack([order[:-1], order[1:]], 1)
    return pairs[labels[pairs].diff()[:, 0] == 0]


def _alike(pairs: Tensor, likeness: Likeness) -> Tensor:
    """Keep the pairs that pass the mildest test at which luck explains few of the passes."""
    all_rows = torch.arange(len(likeness.labels))
    p_values = likeness.p_values(pairs[pairs[:, 0].argsort()[:_MOST_PAIRS]], all_rows)
    for chance, share in _SHARES_NEEDED.items():
        passed = int((p_values <= chance).sum())
        if passed >= share * len(p_values) and is_beyond_chance(passed, len(p_values), chance):
            return pairs[likeness.p_values(pairs, all_rows) <= chance]
    return NO_LINKS

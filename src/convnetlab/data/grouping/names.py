"""Groups that file names give: by the user's pattern, by Roboflow's marks, or by a shared start."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import components, first_rows, links_between_equal
from convnetlab.data.grouping.likeness import Likeness, is_beyond_chance
from convnetlab.errors import InputError, some
from convnetlab.progress import warn

_ROBOFLOW = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{16,}\.\w+$")
_WORD = re.compile(r"\d+|[^\W\d_]+")
_MOST_WORDS = 6
_MOST_PAIRS = 400
_CHANCE, _SHARE_THAT_PASSES = 0.2, 0.6
_LARGEST_SHARE, _LARGEST_WORDY_SHARE = 0.75, 0.15  # of a class, for starts with and without digits


class Named(NamedTuple):
    links: Tensor
    keys: Sequence[str | None]
    """For each image, the part of its name that gives its group, if any."""


def groups_by_pattern(names: Sequence[str], group_by: str) -> list[str | None]:
    """What a pattern captures, or else matches, in each file's name or, failing that, its path."""
    try:
        pattern = re.compile(group_by)
    except (re.error, TypeError) as error:
        raise InputError(f"--group-by takes a regular expression; '{group_by}': {error}.") from None
    readings = (
        [pattern.search(name.rpartition("/")[2]) for name in names],
        [pattern.search(name) for name in names],
    )
    matches = max(readings, key=lambda found: sum(map(bool, found)))
    groups = [(m and ("/".join(filter(None, m.groups())) or m[0])) or None for m in matches]
    unmatched = [name for name, group in zip(names, groups, strict=True) if not group]
    if len(unmatched) == len(names):
        raise InputError(f"--group-by '{pattern.pattern}' matches none of {some(names, 3)}.")
    if unmatched:
        warn(f"--group-by does not match {some(unmatched, 3)}, so each is a group of its own.")
    return groups


def roboflow_copies(names: Sequence[str], labels: Tensor) -> Named:
    """Roboflow names each augmented copy NAME.rf.HASH. Two classes may each have a NAME."""
    keys = [match[1] if ".rf." in n and (match := _ROBOFLOW.search(n)) else None for n in names]
    return Named(links_by_key(keys, labels.tolist()), keys)


def shared_starts(names: Sequence[str], likeness: Likeness) -> Named:
    """Groups of files whose names start alike, as `TRACK_FRAME` does, if their images are alike.

    Each way of cutting the names is tried, from the finest to the coarsest: first within a folder,
    then within a class, and then across classes.
    """
    folders, _, files = zip(*(name.rpartition("/") for name in names), strict=True)
    scopes = [numbered(folders), likeness.labels, torch.zeros_like(likeness.labels)]
    groups, keys = torch.arange(len(names)), list[str | None]([None] * len(names))
    for starts in _cuts(files):
        # An empty start stands for the folder itself, such as one video's.
        starts = [s or folder.rpartition("/")[2] for s, folder in zip(starts, folders, strict=True)]
        codes, narrower = numbered(starts), torch.arange(len(names))
        for scope in scopes:
            sets = first_rows(scope * len(names) + codes)
            if _are_groups(sets, narrower, groups, starts, likeness):
                links = torch.cat([links_between_equal(sets), links_between_equal(groups)])
                groups, keys = components(len(names), links), list(starts)
            narrower = sets
    return Named(links_between_equal(groups), keys)


def links_by_key(keys: Sequence[str | None], scopes: Sequence[int] | None = None) -> Tensor:
    """Links (L, 2) between the rows that have the same key, and the same scope if given."""
    first: dict[Hashable, int] = {}
    links = [
        (row, first.setdefault((key, scopes and scopes[row]), row))
        for row, key in enumerate(keys)
        if key
    ]
    return torch.tensor([link for link in links if link[0] != link[1]]).long().view(-1, 2)


def numbered(values: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(value, len(numbers)) for value in values])


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)


def _cuts(files: Sequence[str]) -> Iterator[list[str]]:
    """The names without their last word or number; then their first few; then nothing of them."""
    stems = [file.rpartition(".")[0] for file in files]
    ends = [[0, *(word.end() for word in _WORD.finditer(stem))] for stem in stems]
    longest = max(map(len, ends)) - 1
    yield [stem[: own[-2]] if len(own) > 2 else stem for stem, own in zip(stems, ends, strict=True)]
    for kept in range(min(longest, _MOST_WORDS), -1, -1):
        yield [stem[: own[min(kept, len(own) - 1)]] for stem, own in zip(stems, ends, strict=True)]


def _are_groups(
    sets: Tensor, narrower: Tensor, groups: Tensor, starts: Sequence[str], likeness: Likeness
) -> bool:
    """Whether random partners within the sets are alike, where they are not linked already."""
    order = sets.argsort(stable=True)  # within a set, the rows are in the order of their hashes
    pairs = torch.stack([order[:-1], order[1:]], 1)
    is_new = (narrower[pairs].diff() != 0) & (groups[pairs].diff() != 0)
    pairs = pairs[((sets[pairs].diff() == 0) & is_new)[:, 0]]
    pairs = pairs[pairs[:, 0].argsort()[:_MOST_PAIRS]]
    if not len(pairs):
        return False
    cells = first_rows(sets * (1 + likeness.labels.max()) + likeness.labels)
    shares = (cells.bincount()[cells] / likeness.labels.bincount()[likeness.labels])[pairs[:, 0]]
    # Names such as `poodle_1` and `beagle_1` in one class are kinds, which both sides need.
    has_digits = torch.tensor([any(map(str.isdigit, starts[row])) for row in pairs[:, 0].tolist()])
    largest = torch.where(has_digits, _LARGEST_SHARE, _LARGEST_WORDY_SHARE)
    if (shares > largest).float().mean() > 0.5:
        return False
    passed, tried = int((likeness.chances(pairs, sets) <= _CHANCE).sum()), len(pairs)
    return passed >= _SHARE_THAT_PASSES * tried and is_beyond_chance(passed, tried, _CHANCE)

"""Groups that file names give: by the user's pattern, by Roboflow's marks, or by a shared start."""

import hashlib
import logging
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import NO_LINKS, components, first_rows, links_between_equal
from convnetlab.data.grouping.likeness import Likeness, is_beyond_chance
from convnetlab.utils.errors import InputError, some

logger = logging.getLogger(__name__)

_ROBOFLOW = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{16,}\.\w+$")
_WORD = re.compile(r"\d+|[^\W\d_]+")
_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d$")
_MOST_WORDS = 6
_MOST_PAIRS, _PAIRS_TO_JUDGE_A_SET = 400, 10
_CHANCE, _SHARE_THAT_PASSES = 0.2, 0.6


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
        logger.warning(
            f"--group-by does not match {some(unmatched, 3)}, so each is a group of its own."
        )
    return groups


def roboflow_originals(names: Sequence[str]) -> list[str | None]:
    """The NAME of each NAME.rf.HASH, as Roboflow calls the augmented copies of a file."""
    return [match[1] if ".rf." in n and (match := _ROBOFLOW.search(n)) else None for n in names]


def links_by_shared_start(names: Sequence[str], likeness: Likeness) -> tuple[Tensor, str]:
    """Link files whose names start alike, as `TRACK_FRAME` does, if their images are alike.

    Each way of cutting the names is tried, from the finest to the coarsest: first within a folder,
    then within a class, and then across classes. Also returns one such start.
    """
    folders, _, files = zip(*(name.rpartition("/") for name in names), strict=True)
    scopes = [numbered(folders), likeness.labels, torch.zeros_like(likeness.labels)]
    groups, example = torch.arange(len(names)), ""
    for starts in _cuts(files):
        if all(starts) and len(set(starts)) == len(starts):
            continue
        # An empty start stands for the folder itself, such as one video's.
        starts = [s or folder.rpartition("/")[2] for s, folder in zip(starts, folders, strict=True)]
        codes, narrower = numbered(starts), torch.arange(len(names))
        limits = {start: _largest_share(start) for start in set(starts)}
        largest = torch.tensor([limits[start] for start in starts])
        for scope in scopes:
            sets = first_rows(scope * len(names) + codes)
            is_small = _shares_of_class(sets, likeness.labels) <= largest
            pairs = _new_pairs(sets, narrower, groups)
            if len(links := _links_if_alike(sets, pairs[is_small[pairs].all(1)], likeness)):
                groups = components(len(names), torch.cat([links, links_between_equal(groups)]))
                example = starts[int(links[0, 0])]
            narrower = sets
    return links_between_equal(groups), example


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


def _largest_share(start: str) -> float:
    """How much of a class the files with this start may be, and still be one group."""
    if _DATE.search(start):
        return 0  # a day's photos share its light, but are no burst
    # Starts without digits, such as `poodle_` and `pug_`, are more often kinds than groups.
    return 0.75 if any(map(str.isdigit, start)) else 0.15


def _shares_of_class(sets: Tensor, labels: Tensor) -> Tensor:
    cells = first_rows(sets * (1 + labels.max()) + labels)
    return cells.bincount()[cells] / labels.bincount()[labels]


def _new_pairs(sets: Tensor, narrower: Tensor, groups: Tensor) -> Tensor:
    """Random pairs within the sets, other than those that narrower sets or groups hold already."""
    order = sets.argsort(stable=True)  # within a set, the rows are in the order of their hashes
    pairs = torch.stack([order[:-1], order[1:]], 1)
    is_new = (narrower[pairs].diff() != 0) & (groups[pairs].diff() != 0)
    return pairs[((sets[pairs].diff() == 0) & is_new)[:, 0]]


def _links_if_alike(sets: Tensor, pairs: Tensor, likeness: Likeness) -> Tensor:
    """Link the pairs' sets if they are alike on the whole, but for any that clearly are not."""
    sample = pairs[pairs[:, 0].argsort()[:_MOST_PAIRS]]
    passed = int((likeness.chances(sample, sets) <= _CHANCE).sum())
    if not is_beyond_chance(passed, len(sample), _CHANCE) or passed < len(sample) / 3:
        return NO_LINKS
    passes, own = (likeness.chances(pairs, sets) <= _CHANCE).float(), sets[pairs[:, 0]]
    tried = own.bincount(minlength=len(sets))
    # The photos of one camera can stand out by their tone alone, and share nothing that they show.
    shapes = own.bincount(likeness.shape_similarities(pairs), len(sets))
    is_unlike = (own.bincount(passes, len(sets)) < 0.35 * tried) | (shapes < 0.15 * tried)
    is_unlike &= tried >= _PAIRS_TO_JUDGE_A_SET
    if not passes[~is_unlike[own]].mean() >= _SHARE_THAT_PASSES:
        return NO_LINKS
    links = links_between_equal(sets)
    return links[((tried > 0) & ~is_unlike)[links[:, 1]]]

"""Groups from file names: by the user's pattern, by Roboflow's marks, or by a shared prefix."""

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
    """Return what a pattern captures, or else matches, in each file's name or else its path."""
    try:
        pattern = re.compile(group_by)
    except (re.error, TypeError) as error:
        raise InputError(f"--group-by takes a regular expression; '{group_by}': {error}.") from None
    searches = (
        [pattern.search(name.rpartition("/")[2]) for name in names],
        [pattern.search(name) for name in names],
    )
    matches = max(searches, key=lambda found: sum(map(bool, found)))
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
    """Extract NAME from each NAME.rf.HASH, as Roboflow calls the augmented copies of a file."""
    return [match[1] if ".rf." in n and (match := _ROBOFLOW.search(n)) else None for n in names]


def links_by_prefix(names: Sequence[str], likeness: Likeness) -> tuple[Tensor, str]:
    """Link files whose names start alike, as `TRACK_FRAME` does, if their images are alike.

    Each way of cutting the names is tried, from the finest to the coarsest: first within a folder,
    then within a class, and then across classes. Also return one such prefix.
    """
    folders, _, files = zip(*(name.rpartition("/") for name in names), strict=True)
    scopes = [numbered(folders), likeness.labels, torch.zeros_like(likeness.labels)]
    groups, example = torch.arange(len(names)), ""
    for prefixes in _prefixes(files):
        if all(prefixes) and len(set(prefixes)) == len(prefixes):
            continue
        # An empty prefix stands for the folder itself, such as one video's.
        prefixes = [
            s or folder.rpartition("/")[2] for s, folder in zip(prefixes, folders, strict=True)
        ]
        codes, narrower = numbered(prefixes), torch.arange(len(names))
        limits = {prefix: _largest_share(prefix) for prefix in set(prefixes)}
        largest = torch.tensor([limits[prefix] for prefix in prefixes])
        for scope in scopes:
            sets = first_rows(scope * len(names) + codes)
            is_small = _shares_of_class(sets, likeness.labels) <= largest
            pairs = _new_pairs(sets, narrower, groups)
            if len(links := _links_if_alike(sets, pairs[is_small[pairs].all(1)], likeness)):
                groups = components(len(names), torch.cat([links, links_between_equal(groups)]))
                example = prefixes[int(links[0, 0])]
            narrower = sets
    return links_between_equal(groups), example


def links_by_key(keys: Sequence[str | None], scopes: Sequence[int] | None = None) -> Tensor:
    """Link the rows that have the same key, and the same scope if given, as (L, 2)."""
    first: dict[Hashable, int] = {}
    links = [
        (row, first.setdefault((key, scopes and scopes[row]), row))
        for row, key in enumerate(keys)
        if key
    ]
    return torch.tensor([link for link in links if link[0] != link[1]]).long().view(-1, 2)


def numbered(values: Iterable[Hashable]) -> Tensor:
    """Number the distinct values in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(value, len(numbers)) for value in values])


def text_hash(text: str) -> int:
    """Hash text to a signed 64-bit integer that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)


def _prefixes(files: Sequence[str]) -> Iterator[list[str]]:
    """Yield the names' prefixes: without the last word or number, then ever fewer first words."""
    stems = [file.rpartition(".")[0] for file in files]
    ends = [[0, *(word.end() for word in _WORD.finditer(stem))] for stem in stems]
    longest = max(map(len, ends)) - 1
    yield [stem[: own[-2]] if len(own) > 2 else stem for stem, own in zip(stems, ends, strict=True)]
    for word_count in range(min(longest, _MOST_WORDS), -1, -1):
        yield [
            stem[: own[min(word_count, len(own) - 1)]]
            for stem, own in zip(stems, ends, strict=True)
        ]


def _largest_share(prefix: str) -> float:
    """Return the largest share of a class that files with this prefix may be, as one group."""
    if _DATE.search(prefix):
        return 0  # a day's photos share its light, but are no burst
    # Prefixes without digits, such as `poodle_` and `pug_`, are more often kinds than groups.
    return 0.75 if any(map(str.isdigit, prefix)) else 0.15


def _shares_of_class(sets: Tensor, labels: Tensor) -> Tensor:
    cells = first_rows(sets * (1 + labels.max()) + labels)
    return cells.bincount()[cells] / labels.bincount()[labels]


def _new_pairs(sets: Tensor, narrower: Tensor, groups: Tensor) -> Tensor:
    """Draw random pairs within the sets, except those that narrower sets or groups hold already."""
    order = sets.argsort(stable=True)  # within a set, the rows are in the order of their hashes
    pairs = torch.stack([order[:-1], order[1:]], 1)
    is_new = (narrower[pairs].diff() != 0) & (groups[pairs].diff() != 0)
    return pairs[((sets[pairs].diff() == 0) & is_new)[:, 0]]


def _links_if_alike(sets: Tensor, pairs: Tensor, likeness: Likeness) -> Tensor:
    """Link the pairs' sets if they are alike on the whole, but for any that clearly are not."""
    sample = pairs[pairs[:, 0].argsort()[:_MOST_PAIRS]]
    passed = int((likeness.p_values(sample, sets) <= _CHANCE).sum())
    if not is_beyond_chance(passed, len(sample), _CHANCE) or passed < len(sample) / 3:
        return NO_LINKS
    passes, own = (likeness.p_values(pairs, sets) <= _CHANCE).float(), sets[pairs[:, 0]]
    tried = own.bincount(minlength=len(sets))
    # The photos of one camera can stand out by their tone alone, and share nothing that they show.
    shapes = own.bincount(likeness.shape_similarities(pairs), len(sets))
    is_unlike = (own.bincount(passes, len(sets)) < 0.35 * tried) | (shapes < 0.15 * tried)
    is_unlike &= tried >= _PAIRS_TO_JUDGE_A_SET
    if not passes[~is_unlike[own]].mean() >= _SHARE_THAT_PASSES:
        return NO_LINKS
    links = links_between_equal(sets)
    return links[((tried > 0) & ~is_unlike)[links[:, 1]]]

"""Which images are copies of each other, and which belong to one group and so to one split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.grouping.clusters import cluster_links
from convnetlab.data.grouping.copies import copy_links
from convnetlab.data.grouping.graph import (
    NO_LINKS,
    components,
    first_rows,
    links_between_equal,
    nearest,
)
from convnetlab.data.grouping.likeness import Likeness
from convnetlab.data.grouping.names import links_by_key, roboflow_copies, shared_starts, text_hash
from convnetlab.data.grouping.sequences import links_by_name_order, links_by_time
from convnetlab.data.grouping.sketches import SMALLEST_SIDE, sketch
from convnetlab.data.mapped import chosen_portions, collect
from convnetlab.pixels import size_of

_NEIGHBOURS = 7
_MOST_OF_A_CLASS, _MOST_OF_OTHER_CLASSES = 0.8, 10

Keys = Sequence[str | None]


@dataclass(frozen=True)
class Clues:
    """What is known of each image that could tie it to others."""

    ids: Tensor
    fingerprints: Tensor
    labels: Tensor
    miniatures: Tensor
    declared: Keys
    """The group that the user gave it."""
    files: Sequence[str] = ()
    """Their paths. Arrays have none."""
    times: Tensor | None = None


class Groups(NamedTuple):
    duplicate_ids: Tensor
    """For each image, the least id among its copies."""
    group_ids: Tensor
    """The same for its group, which includes its copies."""
    split_keys: Tensor
    """What decides its group's split: the group's name if it has one, since that outlasts edits."""
    reasons: tuple[str, ...]
    """Each kind of clue that tied images together, in words."""


def find_groups(clues: Clues) -> Groups:
    """Tie together copies and declared groups or, if none are declared, bursts and tracks too."""
    count, marked = len(clues.ids), roboflow_copies(clues.files, clues.labels)
    copies = torch.cat([links_between_equal(clues.fingerprints), marked.links])
    ties, keys = {"the groups that you gave": links_by_key(clues.declared)}, clues.declared
    if min(size_of(clues.miniatures)) >= SMALLEST_SIDE:
        near_copies, found, found_keys = _by_likeness(clues, find_bursts=not any(keys))
        copies = torch.cat([copies, near_copies])
        ties, keys = ties | found, found_keys or keys
    if not any(keys):
        keys = marked.keys

    links, groups, reasons = NO_LINKS, torch.arange(count), []
    for reason, new in (ties | {"copies": copies}).items():
        if (groups[new[:, 0]] != groups[new[:, 1]]).any():
            links = torch.cat([links, new])
            groups = components(count, links)
            reasons.append(reason)
    group_ids = _least(clues.ids, groups)
    duplicate_ids = _least(clues.ids, components(count, copies))
    return Groups(duplicate_ids, group_ids, _split_keys(keys, groups, group_ids), tuple(reasons))


def _by_likeness(clues: Clues, *, find_bursts: bool) -> tuple[Tensor, dict[str, Tensor], Keys]:
    """Links between near copies; other links, by their reason; and any names of those groups."""
    # One of each set of exact copies is enough. Sorted by id, their given order plays no part.
    rows = clues.ids.argsort(stable=True)
    rows = rows[first_rows(clues.fingerprints[rows]) == torch.arange(len(rows))]
    images, labels = collect(chosen_portions(clues.miniatures, rows), len(rows)), clues.labels[rows]
    sketches = sketch(images)
    similarities, neighbours = (t[:, 1:] for t in nearest(sketches, sketches, 1 + _NEIGHBOURS))
    copies = _without_scenes(copy_links(images, sketches, (similarities, neighbours)), labels)
    if not find_bursts:
        return rows[copies], {}, ()

    likeness = Likeness(images, sketches, labels)
    names = [clues.files[row] for row in rows.tolist()] if clues.files else []
    if names and len((named := shared_starts(names, likeness)).links):
        links = _without_scenes(named.links, labels, copies, may_mix=True)
        by_row = dict(zip(rows.tolist(), named.keys, strict=True))
        reason = f"names that start alike, such as '{named.keys[int(named.links[0, 0])]}'"
        return rows[copies], {reason: rows[links]}, [by_row.get(n) for n in range(len(clues.ids))]

    found = {"likeness": cluster_links(images, neighbours, labels)}
    if names:
        found["runs of alike images with successive names"] = links_by_name_order(names, likeness)
    if clues.times is not None:
        found["bursts of alike photos"] = links_by_time(clues.times[rows], likeness)
    kept, ties = copies, {}
    for reason, links in found.items():
        links = _without_scenes(links, labels, kept)
        kept, ties[reason] = torch.cat([kept, links]), rows[links]
    return rows[copies], ties, ()


def _without_scenes(
    links: Tensor, labels: Tensor, others: Tensor = NO_LINKS, *, may_mix: bool = False
) -> Tensor:
    """Drop the links of a set that, with the `others`, would fill a class or mix classes.

    Such a set shows one fixed scene, or one kind of thing, and both sides of a split need it.
    """
    if not len(links):
        return links
    sets, classes = components(len(labels), torch.cat([links, others])), int(labels.max()) + 1
    codes, counts = (sets * classes + labels).unique(return_counts=True)
    fills_class = counts > (_MOST_OF_A_CLASS * labels.bincount()[codes % classes]).clamp_min(2)
    sizes = sets.bincount(minlength=len(sets))
    commonest = torch.zeros_like(sizes).scatter_reduce(0, codes // classes, counts, "amax")
    is_scene = (sizes - commonest > _MOST_OF_OTHER_CLASSES) & (not may_mix)
    is_scene[codes[fills_class] // classes] = True
    return links[~is_scene[sets[links[:, 0]]]]


def _split_keys(keys: Keys, groups: Tensor, group_ids: Tensor) -> Tensor:
    if not any(keys):
        return group_ids
    none = torch.iinfo(torch.int64).max
    hashes = {key: text_hash(key) if key else none for key in set(keys)}
    named = _least(torch.tensor([hashes[key] for key in keys]), groups)
    return named.where(named != none, group_ids)


def _least(values: Tensor, sets: Tensor) -> Tensor:
    """For each row, the least value in its set. A set is numbered by one of its rows."""
    return values.scatter_reduce(0, sets, values, "amin")[sets]

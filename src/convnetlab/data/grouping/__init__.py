"""Finding duplicate images, and the groups of related images that a split must keep together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import collect, gather_chunks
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
from convnetlab.data.grouping.names import (
    links_by_key,
    links_by_prefix,
    roboflow_originals,
    text_hash,
)
from convnetlab.data.grouping.sequences import links_by_name_order, links_by_time
from convnetlab.data.grouping.sketches import SMALLEST_SIDE, sketch
from convnetlab.utils.errors import some
from convnetlab.utils.pixels import size_of

_NEIGHBOURS = 7
_MOST_OF_A_CLASS = 0.8
_LARGEST_MIXED_SET, _STRAY_LABELS = 12, 2
_COPIES, _CLUSTERS = "copies", "likeness"

Keys = Sequence[str | None]


@dataclass(frozen=True)
class GroupingInputs:
    """The data on each image from which copies and groups are found."""

    ids: Tensor
    pixel_hashes: Tensor
    labels: Tensor
    classes: Sequence[str]
    miniatures: Tensor
    declared: Keys
    """The group that the user gave it."""
    files: Sequence[str] = ()
    """Their paths. Arrays have none."""
    times: Tensor | None = None


class Groups(NamedTuple):
    """The ids that grouping gives each image, and a description of the groups."""

    duplicate_ids: Tensor
    """For each image, the least id among its copies."""
    group_ids: Tensor
    """The same for its group, which includes its copies."""
    subject_ids: Tensor
    """A hash of its label and its group's given name, which holds in other data too; or its id."""
    split_keys: Tensor
    """What decides its group's split."""
    description: str


def find_groups(inputs: GroupingInputs) -> Groups:
    """Group copies and declared groups or, if none are declared, bursts and tracks too."""
    count, originals = len(inputs.ids), roboflow_originals(inputs.files)
    marked = links_by_key(originals, inputs.labels.tolist())  # two classes may each have a 1.jpg
    copies = torch.cat([links_between_equal(inputs.pixel_hashes), marked])
    ties, scenes = {"the groups that you gave": links_by_key(inputs.declared)}, list[int]()
    if min(size_of(inputs.miniatures)) >= SMALLEST_SIDE:
        found, scenes = _by_likeness(inputs)
        copies = torch.cat([copies, found.pop(_COPIES)])
        ties |= found

    links, groups, reasons = NO_LINKS, torch.arange(count), []
    for reason, new in (ties | {_COPIES: copies}).items():
        if (groups[new[:, 0]] != groups[new[:, 1]]).any():
            links = torch.cat([links, new])
            groups = components(count, links)
            reasons.append(reason)
    return Groups(
        _min_per_set(inputs.ids, components(count, copies)),
        _min_per_set(inputs.ids, groups),
        _subject_ids(inputs, inputs.declared if any(inputs.declared) else originals),
        _split_keys(inputs, groups),
        _describe(groups, reasons, [inputs.classes[label] for label in scenes]),
    )


def _by_likeness(inputs: GroupingInputs) -> tuple[dict[str, Tensor], list[int]]:
    """Link similar images, by reason. Also return the classes that are one scene each."""
    # One of each set of exact copies is enough. Sorted by id, their given order plays no part.
    rows = inputs.ids.argsort(stable=True)
    rows = rows[first_rows(inputs.pixel_hashes[rows]) == torch.arange(len(rows))]
    images, labels = collect(gather_chunks(inputs.miniatures, rows), len(rows)), inputs.labels[rows]
    sketches = sketch(images)
    similarities, neighbours = (t[:, 1:] for t in nearest(sketches, sketches, 1 + _NEIGHBOURS))
    found = {_COPIES: copy_links(images, sketches, (similarities, neighbours))}
    if not any(inputs.declared):
        likeness = Likeness(images, sketches, labels)
        if inputs.files:
            found |= _by_name([inputs.files[row] for row in rows.tolist()], likeness)
        if inputs.times is not None:
            found["bursts of alike photos"] = links_by_time(inputs.times[rows], likeness)
        found[_CLUSTERS] = cluster_links(images, neighbours, labels)

    accepted, scenes = NO_LINKS, set[int]()
    for reason, links in found.items():
        links, filled = _without_scenes(
            links, accepted, labels, may_mix=reason not in {_COPIES, _CLUSTERS}
        )
        accepted, found[reason] = torch.cat([accepted, links]), rows[links]
        scenes.update(filled)
    return found, sorted(scenes)


def _by_name(names: Sequence[str], likeness: Likeness) -> dict[str, Tensor]:
    links, example = links_by_prefix(names, likeness)
    others = torch.ones(len(names), dtype=torch.bool).index_fill(0, links.flatten(), False)
    successive = links_by_name_order(names, others, likeness)
    return {
        f"names that start alike, such as '{example}'": links,
        "runs of alike images with successive names": successive,
    }


def _without_scenes(
    links: Tensor, others: Tensor, labels: Tensor, *, may_mix: bool
) -> tuple[Tensor, list[int]]:
    """Drop the links of a set that, with the `others`, fills a class or mixes classes.

    Such a set shows one fixed scene, and both sides of a split need it. Also return the classes
    that such sets fill.
    """
    if not len(links):
        return links, []
    sets, classes = components(len(labels), torch.cat([links, others])), int(labels.max()) + 1
    codes, counts = (sets * classes + labels).unique(return_counts=True)
    filling = codes[counts > (_MOST_OF_A_CLASS * labels.bincount()[codes % classes]).clamp_min(2)]
    sizes = sets.bincount(minlength=len(sets))
    commonest = torch.zeros_like(sizes).scatter_reduce(0, codes // classes, counts, "amax")
    is_scene = (sizes > _LARGEST_MIXED_SET) & (sizes - commonest > _STRAY_LABELS) & (not may_mix)
    is_scene[filling // classes] = True
    return links[~is_scene[sets[links[:, 0]]]], (filling % classes).tolist()


def _split_keys(inputs: GroupingInputs, groups: Tensor) -> Tensor:
    """Key each group by its declared name, or its likeliest original's id. Both outlast edits."""
    keys = _min_per_set(inputs.ids, groups)
    shared = (groups.bincount()[groups] > 1).nonzero()[:, 0].tolist()
    if inputs.files and shared:
        # A copy's name is usually longer than its original's, and a later frame's comes after.
        files = {row: inputs.files[row].rpartition("/")[2] for row in shared}
        shared.sort(key=lambda row: (len(files[row]), files[row], int(inputs.ids[row])))
        rows = torch.tensor(shared)
        keys[rows] = inputs.ids[rows[first_rows(groups[rows])]]
    if not any(inputs.declared):
        return keys
    none = torch.iinfo(torch.int64).max
    hashes = {name: text_hash(name) if name else none for name in set(inputs.declared)}
    named = _min_per_set(torch.tensor([hashes[name] for name in inputs.declared]), groups)
    return named.where(named != none, keys)


def _subject_ids(inputs: GroupingInputs, names: Keys) -> Tensor:
    if not any(names):
        return inputs.ids
    rows = zip(names, inputs.labels.tolist(), inputs.ids.tolist(), strict=True)
    return torch.tensor(
        [text_hash(f"{inputs.classes[label]}/{name}") if name else own for name, label, own in rows]
    )


def _describe(groups: Tensor, reasons: Sequence[str], scenes: Sequence[str]) -> str:
    sizes, sentences = groups.bincount(), []
    if len(shared := sizes[sizes > 1]):
        sentences.append(
            f"{shared.sum():,} of the {len(groups):,} images come in {len(shared):,} "
            f"group{'s' * (len(shared) > 1)} of up to {shared.max():,}, "
            f"tied by: {'; '.join(reasons)}."
        )
    if scenes:
        sentences.append(
            f"The images of {some(scenes, 3)} look like shots of one scene, which both sides of a "
            "split then show. The accuracy holds for that scene, and says nothing of others."
        )
    return " ".join(sentences)


def _min_per_set(values: Tensor, sets: Tensor) -> Tensor:
    """Return for each row the least value in its set. A set is numbered by one of its rows."""
    return values.scatter_reduce(0, sets, values, "amin")[sets]

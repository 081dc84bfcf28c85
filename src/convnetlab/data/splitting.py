"""Splits that keep groups whole, and that stay put when other images come, go or are relabelled."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convnetlab.data.grouping import Groups
from convnetlab.data.image_set import ImageSet
from convnetlab.data.readers.listing import Example
from convnetlab.utils.seeding import derive, stream

# The share of the images that is held out, and the count at which more would add little.
_HELD_OUT = {"test": (0.2, 10_000), "val": (0.1, 2_000)}


def given_splits(examples: Sequence[Example]) -> NDArray[np.str_]:
    """Return each example's split in the source. A lone held-out part becomes the test set."""
    splits = np.array([example.split or "train" for example in examples], dtype="U5")
    if "test" not in splits:
        splits[splits == "val"] = "test"
    return splits


def assign_splits(
    given: NDArray[np.str_], labels: torch.Tensor, groups: Groups, seed: int
) -> NDArray[np.str_]:
    """Keep the splits that the source gives, and cut those it lacks from its training images."""
    splits = given.copy()
    for split, (share, most) in _HELD_OUT.items():
        if split not in splits:
            pool = np.flatnonzero(splits == "train")
            while share * len(pool) > most:
                share *= 0.75  # in steps, so that a few images more or less change nothing
            draws = _draws(groups.split_keys.numpy()[pool], derive(seed, f"{split} split"))
            chosen = _hold_out(labels.numpy()[pool], groups.group_ids.numpy()[pool], draws, share)
            splits[pool[chosen]] = split
    return splits


def stratified_subset(
    images: ImageSet, seed: int, *, fraction: float = 1, per_class: int = 0
) -> ImageSet:
    """Select a fraction of each class, or at most `per_class`. One seed's subsets are nested."""
    if fraction >= 1 and not per_class:
        return images
    quotas = per_class or (fraction * images.class_counts()).round().clamp_min(1)[images.strata]
    return images.take(ranks_in_class(images, seed, "subset") < quotas)


def ranks_in_class(images: ImageSet, seed: int, purpose: str) -> torch.Tensor:
    """Return each image's rank in a shuffle of its class."""
    return ranks_by(torch.randperm(len(images), generator=stream(seed, purpose)), images.strata)


def ranks_by(order: torch.Tensor, kinds: torch.Tensor) -> torch.Tensor:
    """Return each row's rank among the rows of its kind, when all are taken in this order."""
    places, counts = order[kinds[order].argsort(stable=True)].argsort(), kinds.bincount()
    return places - (counts.cumsum(0) - counts)[kinds]


def assign_folds(images: ImageSet, count: int, seed: int) -> torch.Tensor:
    """Assign each image a stratified fold, or −1 where a fold would take a whole class."""
    groups = images.group_ids
    _, first, places_of_groups = np.unique(groups.numpy(), return_index=True, return_inverse=True)
    order = torch.randperm(len(first), generator=stream(seed, "folds"))
    places = order[images.strata[first][order].argsort(stable=True)].argsort()
    folds = (places % count)[places_of_groups]
    present = (images.strata * count + folds).bincount(minlength=len(images.classes) * count)
    is_alone = (present.view(-1, count) > 0).sum(1)[images.strata] < 2
    return folds.masked_fill(torch.isin(groups, groups[is_alone]), -1)


def _draws(keys: NDArray[np.int64], seed: int) -> NDArray[np.float64]:
    """Map each key and the seed to a number in [0, 1), by SplitMix64's mixing."""
    bits = keys.view(np.uint64) ^ np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2**53


def _hold_out(
    labels: NDArray[Any], groups: NDArray[Any], draws: NDArray[Any], share: float
) -> NDArray[np.bool_]:
    """Hold out the groups that drew less than the share, whatever their labels.

    Only a class of few groups can be left with over half of its images held out, or with none.
    Then the groups that drew nearest to the share change sides.
    """
    is_held, sizes = draws < share, np.bincount(labels)
    held = np.bincount(labels[is_held], minlength=len(sizes))
    if ((held > 0) & (2 * held <= sizes) | (sizes == 0)).all():
        return is_held

    members: dict[int, Counter[int]] = {}  # in the order of their draws
    order = np.lexsort((groups, draws))
    for group, label in zip(groups[order].tolist(), labels[order].tolist(), strict=True):
        members.setdefault(group, Counter())[label] += 1
    chosen = set(groups[is_held].tolist())

    def move(group: int, direction: int) -> None:
        chosen.symmetric_difference_update([group])
        for label, count in members[group].items():
            held[label] += direction * count

    for group, counts in reversed(members.items()):
        if group in chosen and any(2 * held[label] > sizes[label] for label in counts):
            move(group, -1)
    # A second pass takes even oversized groups, as long as each class keeps an image.
    for limits in (sizes // 2, sizes - 1):
        for group, counts in members.items():
            is_needed = group not in chosen and any(not held[label] for label in counts)
            if is_needed and all(held[label] + n <= limits[label] for label, n in counts.items()):
                move(group, 1)
    return np.isin(groups, list(chosen))


def stable_subset(images: ImageSet, wanted: int, least_per_class: int = 10) -> torch.Tensor:
    """Pick about `wanted` rows, in the classes' proportions but with some of even the rarest.

    They are chosen by content, so most stay the same when images are added.
    """
    quotas = (images.class_counts() * (wanted / len(images))).ceil().clamp_min(least_per_class)
    ranks = ranks_by(images.pixel_hashes.argsort(stable=True), images.strata)
    return (ranks < quotas[images.strata]).nonzero()[:, 0]

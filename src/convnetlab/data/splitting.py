"""Seeded, stratified splits that keep copies and groups on one side."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from convnetlab.data.copies import components
from convnetlab.data.imageset import ImageSet
from convnetlab.data.listing import Example
from convnetlab.errors import InputError
from convnetlab.seeding import derive, stream

# The share of the images that is held out, and the count at which more would add little.
_HELD_OUT = {"test": (0.2, 10_000), "val": (0.1, 2_000)}

Integers = NDArray[np.int64]


def given_splits(examples: Sequence[Example]) -> NDArray[np.str_]:
    """The split that the source gives each example. Its only held-out part is the test set."""
    splits = np.array([example.split or "train" for example in examples], dtype="U5")
    if "test" not in splits:
        splits[splits == "val"] = "test"
    return splits


def assign_splits(images: ImageSet, examples: Sequence[Example], seed: int) -> NDArray[np.str_]:
    """Keep the splits that the source gives, and cut those it lacks from its training images."""
    splits, labels = given_splits(examples), images.labels.numpy()
    if "train" not in splits:
        raise InputError("The data has only held-out images. Add a training split.")
    units = images.units.numpy()
    for split, (share, most) in _HELD_OUT.items():
        if split not in splits:
            pool = np.flatnonzero(splits == "train")
            rng = np.random.default_rng(derive(seed, f"{split} split"))
            chosen = _hold_out(labels[pool], units[pool], min(share, most / len(pool)), rng)
            splits[pool[chosen]] = split
    return splits


def stratified_subset(
    images: ImageSet, seed: int, *, fraction: float = 1, per_class: int = 0
) -> ImageSet:
    """A fraction of each class, or at most `per_class` of it. One seed's subsets are nested."""
    if fraction >= 1 and not per_class:
        return images
    quotas = per_class or (fraction * images.class_counts()).round().clamp_min(1)[images.labels]
    return images.take(ranks_in_class(images, seed, "subset") < quotas)


def ranks_in_class(images: ImageSet, seed: int, purpose: str) -> torch.Tensor:
    """Each image's place in a shuffle of its class."""
    return ranks_by(torch.randperm(len(images), generator=stream(seed, purpose)), images.labels)


def ranks_by(order: torch.Tensor, kinds: torch.Tensor) -> torch.Tensor:
    """Each row's place among the rows of its kind, when all are taken in this order."""
    places, counts = order[kinds[order].argsort(stable=True)].argsort(), kinds.bincount()
    return places - (counts.cumsum(0) - counts)[kinds]


def assign_folds(images: ImageSet, count: int, seed: int) -> torch.Tensor:
    """A fold for each image, even in each class. It is −1 where a class would have none left."""
    _, first, units = np.unique(images.units.numpy(), return_index=True, return_inverse=True)
    order = torch.randperm(len(first), generator=stream(seed, "folds"))
    places = order[images.labels[first][order].argsort(stable=True)].argsort()
    folds = (places % count)[units]
    present = (images.labels * count + folds).bincount(minlength=len(images.classes) * count)
    is_alone = (present.view(-1, count) > 0).sum(1)[images.labels] < 2
    return folds.masked_fill(torch.isin(images.units, images.units[is_alone]), -1)


def inseparable_units(pictures: torch.Tensor, groups: Sequence[str | None]) -> torch.Tensor:
    """For each image, the least picture among its copies, its group, their copies, and so on."""
    distinct, kinds = pictures.unique(return_inverse=True)
    first: dict[str, int] = {}
    links = [(row, first.setdefault(group, row)) for row, group in enumerate(groups) if group]
    return distinct[components(len(distinct), kinds[torch.tensor(links, dtype=torch.int64)])][kinds]


def _hold_out(
    labels: Integers, units: Integers, share: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Take whole units in random order, each if it brings the classes nearer to their quotas."""
    members: dict[int, dict[int, int]] = {}
    for unit, label in zip(units.tolist(), labels.tolist(), strict=True):
        counts = members.setdefault(unit, {})
        counts[label] = counts.get(label, 0) + 1
    left = np.bincount(labels).tolist()
    wanted = [max(1, round(share * count)) if count > 1 else 0 for count in left]
    quota, taken = wanted.copy(), []
    order = rng.permutation(list(members)).tolist()
    # A second pass takes even oversized units, for the classes that would otherwise get none.
    for generous in (False, True):
        passed_over = []
        for unit in order:
            counts = members[unit]
            if generous:
                helps = any(0 < wanted[label] == quota[label] for label in counts)
            else:
                helps = sum(abs(wanted[c] - n) - abs(wanted[c]) for c, n in counts.items()) < 0
            if helps and all(left[label] > count for label, count in counts.items()):
                taken.append(unit)
                for label, count in counts.items():
                    wanted[label] -= count
                    left[label] -= count
            else:
                passed_over.append(unit)
        order = passed_over
    return np.isin(units, taken)

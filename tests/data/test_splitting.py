from itertools import product

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import convnetlab as cnl
from convnetlab.data.listing import Example
from convnetlab.data.splitting import (
    assign_folds,
    assign_splits,
    inseparable_units,
    stratified_subset,
)


def numbered(pictures, labels):
    """Images that are equal exactly where `pictures` are."""
    images = torch.tensor(pictures, dtype=torch.int32).view(torch.uint8).view(-1, 1, 2, 2)
    return cnl.ImageSet(images, torch.tensor(labels), tuple(map(str, range(max(labels) + 1))))


@given(st.lists(st.integers(3, 200), min_size=2, max_size=5), st.integers(0, 99))
def test_each_class_gives_its_share(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes).tolist()
    splits = assign_splits(
        numbered(range(len(labels)), labels), [Example("", "")] * len(labels), seed
    )
    for label, size in enumerate(sizes):
        own = splits[np.array(labels) == label].tolist()
        assert own.count("test") == max(1, round(0.2 * size))
        assert own.count("val") == max(1, round(0.1 * (size - own.count("test"))))


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.integers(0, 2), st.sampled_from([None, *"abcdefghij"])),
        min_size=10,
        max_size=80,
    )
)
def test_copies_and_groups_stay_on_one_side(rows):
    pictures, labels, groups = zip(*rows, strict=True)
    examples = [Example("", "", group=group) for group in groups]
    images = numbered(pictures, labels)
    images.knowing(units=inseparable_units(images.pictures, groups))
    splits, folds = assign_splits(images, examples, 0), assign_folds(images, 3, 0)
    for keys, parts in product((pictures, groups), (splits, folds.tolist())):
        sides = {(key, part) for key, part in zip(keys, parts, strict=True) if key is not None}
        assert len(sides) == len(set(keys) - {None})
    assert set(np.array(labels)[splits == "train"]) == set(labels)
    assert all(set(images.labels[folds != fold].tolist()) == set(labels) for fold in range(3))


def test_the_split_seed_decides(stripes):
    first, again, other = (cnl.load_data(stripes(20), split_seed=n).test.names for n in (0, 0, 1))
    assert first == again != other


def test_subsets_are_stratified_and_nested():
    images = numbered(range(60), [0, 0, 1] * 20)
    small, large = (stratified_subset(images, 0, fraction=share) for share in (0.1, 0.5))
    assert (small.class_counts().tolist(), large.class_counts().tolist()) == ([4, 2], [20, 10])
    assert set(small.names) < set(large.names)
    assert stratified_subset(images, 0, per_class=25).class_counts().tolist() == [25, 20]

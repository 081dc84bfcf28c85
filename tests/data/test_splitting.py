import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import convnetlab as cnl
from convnetlab.data.grouping import GroupingInputs, find_groups
from convnetlab.data.splitting import assign_folds, assign_splits, stratified_subset


def numbered(pictures, labels):
    """Images that are equal exactly where `pictures` are."""
    images = torch.tensor(pictures, dtype=torch.int32).view(torch.uint8).view(-1, 1, 2, 2)
    return cnl.ImageSet(images, torch.tensor(labels), tuple(map(str, range(max(labels) + 1))))


def split(images, groups=None, seed=0):
    groups = groups or [None] * len(images)
    found = find_groups(
        GroupingInputs(
            images.ids, images.pixel_hashes, images.labels, images.classes, images.images, groups
        )
    )
    images.with_ids(group_ids=found.group_ids)
    return assign_splits(np.full(len(images), "train"), images.labels, found, seed)


def places(data):
    """Each file's split, by its name without the class."""
    return {n.rpartition("/")[2]: split for split, images in data.items() for n in images.names}


@given(st.lists(st.integers(3, 60), min_size=2, max_size=5), st.integers(0, 99))
def test_each_class_is_in_each_split_and_keeps_most_for_learning(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    splits = split(numbered(range(len(labels)), labels.tolist()), seed=seed)
    for label, size in enumerate(sizes):
        own = splits[labels == label].tolist()
        assert set(own) == {"train", "val", "test"}
        assert own.count("test") <= size / 2


def test_a_fifth_is_for_testing_and_a_tenth_of_the_rest_for_validation():
    splits = split(numbered(range(20_000), [0, 1] * 10_000)).tolist()
    assert binomtest(splits.count("test"), 20_000, 0.2).pvalue > 0.01
    assert binomtest(splits.count("val"), 20_000, 0.08).pvalue > 0.01


def test_a_large_set_holds_out_no_more_than_is_of_use():
    splits = split(numbered(range(120_000), [0, 1] * 60_000)).tolist()
    assert 7_300 < splits.count("test") < 10_300
    assert 1_400 < splits.count("val") < 2_100


@pytest.mark.parametrize("seed", range(3))
def test_an_image_keeps_its_split_whatever_happens_to_the_others(seed, blobs, write_images):
    images, rng = blobs(160, seed=seed), np.random.default_rng(seed)
    folder = write_images("set", {f"{'ab'[n % 2]}/{n}.png": images[n] for n in range(150)})
    before, paths = places(cnl.load_data(folder)), rng.permutation(sorted(folder.glob("*/*")))
    for path in paths[:5]:
        path.rename(folder / {"a": "b", "b": "a"}[path.parent.name] / path.name)
    for path in paths[5:10]:
        path.unlink()
    write_images(folder, {f"a/{n}.png": images[n] for n in range(150, 160)})
    after = places(cnl.load_data(folder))
    assert {name: after[name] for name in before if name in after}.items() <= before.items()


def test_a_named_group_keeps_its_split_as_its_images_come_and_go(blobs, write_images):
    names = [f"{'ab'[n // 5 % 2]}/p{n // 5}_{n % 5}.png" for n in range(400)]
    folder = write_images("set", dict(zip(names, blobs(400, side=8), strict=True)))
    before = places(cnl.load_data(folder, group_by=r"p\d+"))
    for path in folder.glob("*/*_[01].png"):
        path.unlink()
    assert places(cnl.load_data(folder, group_by=r"p\d+")).items() <= before.items()


@pytest.mark.parametrize("reading", [{"image_size": 9}, {"image_size": 40, "resize": "crop"}])
def test_splits_and_groups_do_not_depend_on_the_decoded_size(reading, blobs, write_images):
    images = {f"{'ab'[n % 2]}/{n}.png": image for n, image in enumerate(blobs(60))}
    images |= {name.replace("/", "/x"): image[:, ::-1] for name, image in images.items()}
    usual, other = (cnl.load_data(write_images("set", images), **how) for how in ({}, reading))
    assert places(usual) == places(other)
    assert usual.test.ids.equal(other.test.ids)
    assert usual.test.group_ids.equal(other.test.group_ids)


def test_splits_depend_on_neither_names_nor_order(photos, stripes):
    renamed = shutil.copytree(photos, "renamed")
    for number, path in enumerate(sorted(Path(renamed).glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"x{number}.png"))
    images, labels = stripes(30)
    for pair in ((photos, renamed), ((images, labels), (images[::-1], labels[::-1]))):
        one, other = (set(cnl.load_data(source).test.pixel_hashes.tolist()) for source in pair)
        assert one == other


def test_test_images_have_no_say_in_the_format(blobs, write_images):
    grey = {
        f"train/{n % 2}/{n}.png": image[..., 0].astype(np.uint16) * 4
        for n, image in enumerate(blobs(40))
    }
    odd = blobs(40, side=32, seed=1)
    bright = {
        f"test/0/{n}.png": image[..., 0].astype(np.uint16) * 257 for n, image in enumerate(odd)
    }
    coloured = {f"test/1/{n}.png": image for n, image in enumerate(odd)}
    found = cnl.load_data(write_images("set", grey | bright | coloured)).format
    assert (found.size, found.channels, found.value_range) == ((24, 24), 1, (0, 1023))
    arrays = {"x_train": blobs(40) / 255, "x_test": blobs(40, seed=1) * 9.0}
    data = cnl.load_data(arrays | {"y_train": [0, 1] * 20, "y_test": [0, 1] * 20})
    assert data.train.images.max() == 255


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.integers(0, 2), st.sampled_from([None, *"abcdefghij"])),
        min_size=10,
        max_size=80,
    )
)
def test_copies_and_groups_stay_on_one_side(rows):
    pictures, labels, groups = zip(*rows, strict=True)
    images = numbered(pictures, labels)
    splits, folds = split(images, groups), assign_folds(images, 3, 0)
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


def test_adding_edited_copies_moves_no_original(blobs, write_images):
    images = {f"{'ab'[n % 2]}/photo{n}.png": image for n, image in enumerate(blobs(100))}
    before = places(cnl.load_data(write_images("set", images)))
    write_images("set", {n.replace(".", "_flip."): image[:, ::-1] for n, image in images.items()})
    assert before.items() <= places(cnl.load_data("set")).items()


def test_a_few_files_of_a_far_wider_range_do_not_flatten_the_others(blobs, write_images):
    values = blobs(62)[..., 0].astype(np.uint16)
    images = {
        f"{n % 2}/{n}.png": one * 257 if n < 2 else one // 5 + 200 for n, one in enumerate(values)
    }
    data = cnl.load_data(write_images("set", images))
    assert len((data.pool + data.test).group_ids.unique()) == 62
    assert data.train.images.float().std((1, 2, 3)).median() > 5

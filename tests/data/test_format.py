"""The size, channels, value range and background that a data set is given."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convnetlab as cnl
from convnetlab.data.decoding.arrays import array_to_bytes, value_range_of


def load(train, odd=()):
    """Load two classes that alternate. The odd images join the training images."""
    for split, images in {"train": [*train, *odd], "test": train[:4]}.items():
        for number, image in enumerate(images):
            path = Path(f"set/{split}/{number % 2}/{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return cnl.load_data("set")


def noise(count, low, high, kind, shape=(12, 12)):
    return np.random.default_rng(0).uniform(low, high, (count, *shape)).astype(kind)


@pytest.mark.parametrize(
    "odd",
    [
        noise(1, 0, 65535, np.uint16),
        noise(1, 0, 255, np.uint8, (12, 12, 3)),
        noise(1, 200, 310, np.uint16, (40, 30)),
        np.pad(np.full((1, 2, 2, 4), 255, np.uint8), [(0, 0), (5, 5), (5, 5), (0, 0)]),
    ],
    ids=["bright", "colour", "large", "white on clear"],
)
def test_one_odd_file_does_not_change_the_format(odd):
    usual = noise(30, 200, 310, np.uint16)
    clean, data = load(usual), load(usual, odd)
    assert data.format == clean.format
    assert (data.format.size, data.format.channels) == ((12, 12), 1)
    assert len(data.test.images.unique()) > 100


def test_one_deep_file_among_bytes_sets_no_range():
    data = load(noise(30, 0, 255, np.uint8), noise(1, 0, 4095, np.uint16))
    assert data.format.value_range is None


def test_a_minority_in_colour_keeps_its_colour():
    data = load(noise(40, 0, 255, np.uint8), noise(5, 0, 255, np.uint8, (12, 12, 3)))
    assert data.format.channels == 3


def test_one_more_file_does_not_move_the_typical_size():
    images = [noise(1, 0, 255, np.uint8, (side, side))[0] for side in (38, 39, 42, 43) * 2]
    assert load(images).format.size == load(images, images[3:4] * 2).format.size == (40, 40)


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(1000, 250), (990, 260)], (448, 112)),
        ([(250, 500), (300, 600)], (158, 317)),
        ([(1000, 250), (250, 1000)], (224, 224)),
        ([(400, 600), (300, 450)], (224, 224)),
    ],
)
def test_images_that_are_all_long_the_same_way_keep_their_shape(shapes, size):
    images = [noise(1, 0, 255, np.uint8, shape)[0] for shape in shapes * 3]
    assert load(images).format.size == size


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (-1, 1), (200, 310), (-900, 2500)])
def test_one_odd_image_in_an_array_does_not_flatten_the_others(low, high):
    images = noise(40, low, high, np.float32)
    images[7] = noise(1, -1e5, 1e5, np.float32)
    data = cnl.load_data((images, ["a", "b"] * 20))
    assert data.train.images.float().std() > 20
    assert (data.format.value_range is None) == (low == 0)


def test_a_subset_nearly_always_gets_the_same_range():
    rng, same = np.random.default_rng(0), 0
    for _ in range(100):
        images = rng.normal(rng.uniform(-50, 3000), rng.uniform(1, 100), (100, 8, 8, 1))
        same += value_range_of(images, range(100)) == value_range_of(images, range(80))
    assert same >= 85


def test_only_the_given_rows_decide_an_arrays_range():
    images = np.concatenate([noise(10, 0, 1, float), noise(10, 0, 255, float)])[..., None]
    pixels, kept = array_to_bytes(images, value_range_of(images, range(10)), adapt=True)
    assert kept is None
    assert np.abs(pixels[:10, 0].numpy() - 255 * images[:10, ..., 0]).max() <= 0.51


@pytest.mark.parametrize(
    ("inks", "background"), [((255, 255), 0), ((240, 90), 0), ((0, 0), 255), ((0, 255), 128)]
)
def test_the_background_lets_the_drawings_show(inks, background):
    drawings = np.zeros((20, 24, 24, 4), np.uint8)
    for number, drawing in enumerate(drawings):
        drawing[number, 2:20] = (inks[number % 2],) * 3 + (255,)
    data = load(drawings)
    assert data.format.background == background
    assert {frozenset(image.unique().tolist()) for image in data.test.images} == {
        frozenset({ink, background}) for ink in inks
    }

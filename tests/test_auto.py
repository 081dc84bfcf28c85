import numpy as np
import pytest
import torch

import convnetlab as cnl
from convnetlab import auto
from convnetlab.device import Hardware


def choose(data, **given):
    return auto.choose(given, data, 0, Hardware.choose("cpu")).recipe


def test_photos_get_pretrained_features_and_small_images_fastnet(stripes, data):
    assert choose(cnl.load_data(stripes(5, side=64))).model == auto.BACKBONE
    assert choose(data).model == "fastnet"


@pytest.mark.parametrize(("axis", "safe"), [(1, True), (2, False)])
def test_flips_are_used_only_where_a_mirror_image_keeps_its_class(axis, safe):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    saw = np.expand_dims(np.arange(16) % 4 - 1.5, [d for d in range(3) if d != axis])
    images = 0.5 + 0.15 * saw * (2 * labels[:, None, None] - 1) + rng.normal(0, 0.05, (400, 16, 16))
    assert choose(cnl.load_data((images.clip(0, 1), labels)))["flip"] is safe


def test_what_the_user_gives_stands(data):
    recipe = choose(data, steps=7, widths=[8], flip=True)
    assert (recipe["steps"], recipe["epochs"], recipe["widths"], recipe["flip"]) == (
        7,
        0,
        [8],
        True,
    )


def test_the_saved_recipe_makes_the_same_model_again(data):
    first = cnl.fit(data, epochs=2, out="run", report=False)
    again = cnl.fit(data, "run/recipe.toml")
    assert torch.equal(first.model(data.test.images), again.model(data.test.images))


def test_a_trial_net_that_learns_nothing_allows_no_flips():
    noise = np.random.default_rng(0).random((400, 8, 8))
    assert choose(cnl.load_data((noise, np.arange(400) % 2)))["flip"] is False

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

import convnetlab as cnl
from convnetlab.data import copies


def scenes(count, side=64, seed=0):
    """Random pictures with structure at every scale, as photos have."""
    noise = np.random.default_rng(seed).normal(size=(count, side, side, 3))
    layers = (gaussian_filter(noise, (0, width, width, 0)) * width for width in (1, 3, 8))
    return (128 + 100 * sum(layers)).clip(0, 255).astype(np.uint8)


def degraded(picture, scale, quality):
    image, file = Image.fromarray(picture), io.BytesIO()
    image.resize([round(scale * side) for side in image.size]).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file).resize(image.size, Image.Resampling.BILINEAR))


def families(pictures, labels=None):
    images = torch.from_numpy(np.stack(pictures)).movedim(3, 1)
    labels = torch.zeros(len(images), dtype=torch.int64) if labels is None else labels
    found = copies.find_copies(images, cnl.ImageSet(images, labels, ("a",)).fingerprints, labels)
    return {tuple((found == key).nonzero()[:, 0].tolist()) for key in found.unique()}


@pytest.mark.parametrize("leaf", [2048, 32])  # compared all with all, and in trees
def test_resized_and_recompressed_copies_are_found_and_nothing_else(monkeypatch, leaf):
    monkeypatch.setattr(copies, "_ONE_LEAF", leaf)
    monkeypatch.setattr(copies, "_LEAF", leaf)
    originals, ways = scenes(200), [(0.5, 90), (0.75, 60), (1, 40), (2, 75)] * 5
    planted = [degraded(picture, *way) for picture, way in zip(originals, ways, strict=False)]
    found = {family for family in families([*originals, *planted]) if len(family) > 1}
    assert found == {(row, 200 + row) for row in range(20)}


def test_many_copies_of_one_picture_are_one_family():
    first, *others = scenes(200)
    planted = [degraded(first, scale, q) for scale in (0.6, 0.8, 1, 1.5) for q in range(50, 95)]
    assert tuple(range(180)) in families([*planted, *others])


@pytest.mark.parametrize("side", [8, 32])
def test_digits_are_no_copies(side):
    digits = (Image.fromarray((digit * 15).astype(np.uint8)) for digit in load_digits().images)
    assert len(families([np.atleast_3d(digit.resize((side, side))) for digit in digits])) == 1797


def test_textures_under_one_light_are_no_copies():
    light = np.linspace(40, 200, 64)[:, None, None]
    grain = np.random.default_rng(0).normal(0, 6, (100, 64, 64, 1))
    assert len(families(list((light + grain).astype(np.uint8)))) == 100


@pytest.mark.parametrize("noise", [4, 20])
def test_shots_of_one_pattern_with_their_own_noise_are_no_copies(noise):
    grain = np.random.default_rng(0).normal(0, noise, (40, 64, 64, 3))
    shots = gaussian_filter(scenes(20), (0, 2, 2, 0)).repeat(2, 0) + grain
    assert len(families(list(shots.clip(0, 255).astype(np.uint8)))) == 40


def test_one_scene_with_small_flaws_in_several_classes_is_no_family():
    parts = np.repeat(scenes(1), 60, 0)
    parts[range(60), range(60), 9] = 0
    assert len(families(list(parts), torch.arange(60) % 2)) == 60


def test_a_split_keeps_resized_copies_together(tmp_path):
    for number, picture in enumerate(scenes(40)):
        (folder := tmp_path / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
        Image.fromarray(picture).resize((100, 100)).save(folder / f"{number}.jpg")
    for _, images in cnl.load_data("set").items():
        stems = [name.partition(".")[0] for name in images.names]
        assert len(stems) == 2 * len(set(stems)) > 0

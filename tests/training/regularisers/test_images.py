"""The regularisers that change a batch, against their definitions."""

from dataclasses import replace
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import convnetlab as cnl
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training import regularisers as r
from convnetlab.training.regularisers.base import Batch, RegulariserContext
from convnetlab.utils.pixels import as_float

COUNT = 2000


def context():
    return RegulariserContext(
        torch.nn.Identity(), SingleLabel(("a", "b")), torch.Generator().manual_seed(0)
    )


def batch_of(images):
    rows = torch.arange(len(images))
    return Batch(images, F.one_hot(rows % 2).float(), rows)


def apply(regulariser, image):
    """The results for many copies of one image."""
    return as_float(regulariser.augment(batch_of(image.repeat(COUNT, 1, 1, 1)), context()).images)


def is_uniform(values, low, high):
    inside = low - 1e-6 <= values.min() and values.max() <= high + 1e-6
    return inside and stats.kstest(values.flatten(), "uniform", (low, high - low)).pvalue > 0.001


def test_half_are_mirrored_and_each_every_other_time():
    batch = batch_of(torch.tensor([[[[0.0, 1.0]]]]).repeat(COUNT, 1, 1, 1))
    first, second = (
        r.Flip(flip=True).augment(replace(batch, visits=visits), context()).images[:, 0, 0, 0]
        for visits in (0, 1)
    )
    assert first.mean() == pytest.approx(0.5, abs=0.02)
    assert (first + second == 1).all()


def test_vertical_flips():
    tops = apply(r.Flip(flip_vertical=True), torch.tensor([[[0.0], [1.0]]]))[:, 0, 0, 0]
    assert tops.mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("regulariser", "offsets"),
    [(r.Crop(crop=7), 9), (r.Crop(crop=9, crop_padding=2), 25), (r.Translate(translate=1), 9)],
)
def test_every_offset_is_equally_likely(regulariser, offsets):
    dot = torch.zeros(1, 9, 9)
    dot[0, 4, 4] = 1
    counts = apply(regulariser, dot).flatten(1).argmax(1).unique(return_counts=True)[1]
    assert len(counts) == offsets
    assert stats.chisquare(counts).pvalue > 0.001


def test_resized_crop_keeps_the_stated_area():
    ramp = (torch.arange(32) + 0.5) / 32
    results = apply(
        r.ResizedCrop(resized_crop=0.6), torch.stack(torch.meshgrid(ramp, ramp, indexing="ij"))
    )
    heights, widths = 2 * (results[:, :, 24, 24] - results[:, :, 8, 8]).T
    assert is_uniform(heights * widths, 0.4, 1)
    assert (
        3 / 4 - 1e-3
        < (widths / heights).min()
        < 0.8
        < 1.25
        < (widths / heights).max()
        < 4 / 3 + 1e-3
    )


def test_rotation_angles():
    results = apply(r.Rotate(rotate=30), torch.arange(9.0).expand(1, 9, 9))[:, 0]
    angles = torch.atan2(results[:, 3, 4] - results[:, 5, 4], results[:, 4, 5] - results[:, 4, 3])
    assert is_uniform(angles.rad2deg(), -30.001, 30.001)


def test_contrast_is_one_factor_an_image():
    image = torch.randint(1, 256, (3, 2, 2), dtype=torch.uint8)
    factors = (apply(r.Contrast(contrast=True), image) / (image / 255)).flatten(1)
    assert factors.std(1).max() < 1e-6
    assert is_uniform(factors[:, 0], 0.8, 1.2)


def test_tint_is_one_colour_an_image():
    added = apply(r.Tint(tint=True), torch.zeros(3, 2, 2))
    assert (added == added[:, :, :1, :1]).all()
    assert is_uniform(added[:, :, 0, 0] * 255, -10, 10)
    assert (added[:, 0] != added[:, 1]).all()


def test_input_noise_has_the_stated_deviation():
    image = torch.zeros(1, 2, 2)
    gaussian = apply(r.InputNoise(input_noise=0.1), image)
    assert stats.kstest(gaussian.flatten(), stats.norm(0, 0.1).cdf).pvalue > 0.001
    uniform = apply(r.InputNoise(input_noise=0.1, input_noise_kind="uniform"), image)
    assert is_uniform(uniform, -0.1 * sqrt(3), 0.1 * sqrt(3))


def test_noisy_copies_are_drawn_once():
    grey = torch.tensor([80, 160], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 1, 40, 40)
    noise = r.InputNoise(input_noise=0.04, noisy_copies=3)
    copies = noise.examples(cnl.ImageSet(grey, torch.tensor([0, 1]), ("a", "b")), context())
    assert copies.labels.tolist() == [0, 1] * 3
    assert len(copies.pixel_hashes.unique()) == 6
    assert (copies.images.float() - grey[copies.labels]).std() == pytest.approx(
        0.04 * 255, rel=0.03
    )
    assert noise.augment(batch_of(copies.images), context()).images is copies.images


def test_cutout_hides_a_box_of_the_stated_side():
    hidden = apply(r.Cutout(cutout=0.25), torch.ones(1, 16, 16)) == 0.5
    areas = hidden.sum((1, 2, 3))
    assert (areas.min(), areas.median(), areas.max()) == (4, 16, 16)


@pytest.mark.parametrize("mixer", [r.Mixup(mixup=0.4), r.CutMix(cutmix=1)])
def test_targets_are_mixed_as_the_pixels_are(mixer):
    images = (torch.arange(COUNT) % 2).float().view(-1, 1, 1, 1).repeat(1, 3, 8, 8)
    mixed = mixer.augment(batch_of(images), context())
    torch.testing.assert_close(mixed.targets[:, 1], mixed.images.mean((1, 2, 3)))
    if isinstance(mixer, r.Mixup):
        assert stats.kstest(mixed.targets[::2, 1], "beta", (0.4, 0.4)).pvalue > 0.001
    else:
        assert set(mixed.images.unique().tolist()) == {0, 1}
        assert 0.2 < mixed.targets[::2, 1].mean() < 0.5


def test_label_smoothing_equals_pytorchs():
    logits, batch = torch.randn(6, 2), batch_of(torch.zeros(6, 1, 1, 1))
    targets = r.LabelSmoothing(label_smoothing=0.2).augment(batch, context()).targets
    wanted = F.cross_entropy(logits, batch.rows % 2, label_smoothing=0.2)
    torch.testing.assert_close(F.cross_entropy(logits, targets), wanted)

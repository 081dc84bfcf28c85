"""Each batch operation against torchvision, one image at a time."""

from math import pi

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as tv

from convnetlab.data import transforms
from convnetlab.utils.pixels import resize, resize_matrix


def batch(count=5, channels=3, height=9, width=12):
    return torch.randint(256, (count, channels, height, width), dtype=torch.uint8)


@given(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 12), st.booleans())
def test_crop(channels, height, width, floats):
    images = batch(channels=channels) / 255 if floats else batch(channels=channels)
    top, left = torch.randint(10 - height, (5,)), torch.randint(13 - width, (5,))
    wanted = [tv.crop(*row, height, width) for row in zip(images, top, left, strict=True)]
    assert torch.equal(transforms.crop(images, top, left, (height, width)), torch.stack(wanted))


@pytest.mark.parametrize(("fill", "mode"), [("reflect", "reflect"), ("zeros", "constant")])
def test_pad(fill, mode):
    images = batch()
    assert torch.equal(transforms.pad(images, 2, fill), tv.pad(images, 2, padding_mode=mode))


@pytest.mark.parametrize(("dim", "reference"), [(3, tv.hflip), (2, tv.vflip)])
@pytest.mark.parametrize("chosen", [[True, False, False, True, True], [False] * 5])
def test_flip_changes_only_the_chosen(dim, reference, chosen):
    images = batch()
    before = images.clone()
    wanted = [
        reference(image) if pick else image for image, pick in zip(images, chosen, strict=True)
    ]
    assert torch.equal(transforms.flip(images, torch.tensor(chosen), dim), torch.stack(wanted))
    assert torch.equal(images, before)


def test_fixed_crops():
    images = batch()
    *corners, centre = tv.five_crop(images, (5, 6))
    assert torch.equal(
        torch.stack(transforms.fixed_crops(images, (5, 6))), torch.stack([centre, *corners])
    )


def test_fivefold():
    images = batch()
    shifts = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]
    wanted = [tv.affine(images, 0, shift, 1, [0]) for shift in shifts]
    assert torch.equal(transforms.fivefold(images), torch.cat(wanted))


def test_rotate_keeps_right_angles_in_an_oblong_image():
    images = batch(2, height=20, width=30) / 255
    turned = transforms.rotate(images, torch.tensor([pi / 9, -pi / 2]))
    for image, result, degrees in zip(images, turned, (20, -90), strict=True):
        wanted = tv.rotate(image, degrees, tv.InterpolationMode.BILINEAR)
        torch.testing.assert_close(
            result[:, 5:15, 10:20], wanted[:, 5:15, 10:20], atol=1e-4, rtol=0
        )


def test_zoom():
    images = batch(1, height=16, width=16) / 255
    zoomed = transforms.zoom(images, torch.tensor([[0.25, 0.5]]), torch.tensor([[0.5, 0.25]]))
    wanted = tv.resized_crop(images, top=8, left=4, height=4, width=8, size=(16, 16))
    torch.testing.assert_close(zoomed[..., 2:-2, 1:-1], wanted[..., 2:-2, 1:-1], atol=1e-4, rtol=0)


def test_boxes():
    wanted = torch.zeros(1, 1, 8, 4, dtype=torch.bool)
    wanted[..., 0:4, 2:4] = True
    assert torch.equal(
        transforms.boxes((8, 4), torch.tensor([[0.25, 0.75]]), torch.tensor([0.5])), wanted
    )


@pytest.mark.parametrize("new", [16, 18, 25, 40])
def test_the_matrices_that_resize_on_a_gpu_give_pytorchs_values(new):
    pixels, blend = (
        torch.rand(2, 3, 32, 32),
        resize_matrix(32, new, torch.device("cpu"), blurs=False),
    )
    wanted = tv.resize(pixels, [new, new], antialias=False)
    torch.testing.assert_close(blend @ pixels @ blend.T, wanted)
    torch.testing.assert_close(resize(pixels, (new, new), sharp=True), wanted)

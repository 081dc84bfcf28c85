"""The layers against slow, obvious versions."""

from itertools import product
from math import inf

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.signal.windows import gaussian
from torch.autograd import gradcheck

from convnetlab.models.nets.fastnet import Whitening
from convnetlab.models.nets.normalisation import LocalNormalisation, YuvContrast, preprocessing
from convnetlab.models.nets.pooling import LpPool, MaxPool
from convnetlab.models.nets.spectral import correlate


def kernel(window):
    weights = np.outer(*[gaussian(window, window / 4)] * 2)
    return weights / weights.sum()


def slow_lp_pool(maps, power, window, stride):
    maps = maps.double().abs().numpy()
    rows, columns = (range(0, side - window + 1, stride) for side in maps.shape[2:])
    result = np.empty((*maps.shape[:2], len(rows), len(columns)))
    for (i, y), (j, x) in product(enumerate(rows), enumerate(columns)):
        patch = maps[:, :, y : y + window, x : x + window]
        if power == inf:
            result[:, :, i, j] = patch.max((2, 3))
        else:
            result[:, :, i, j] = (kernel(window) * patch**power).sum((2, 3)) ** (1 / power)
    return torch.from_numpy(result)


def slow_normalise(maps, window, divisive):
    def local_mean(values):
        def blur(plane):
            return ndimage.correlate(plane, kernel(window), mode="constant")

        return blur(values.mean(0)) / blur(np.ones(values.shape[1:]))

    centred = maps - local_mean(maps)
    deviation = np.sqrt(local_mean(centred**2))
    return centred / np.maximum(deviation, deviation.mean()) if divisive else centred


@pytest.mark.parametrize("power", [1, 1.5, 2, 4, 12, 32, inf])
@pytest.mark.parametrize(("window", "stride"), [(2, 2), (5, 3), (3, 1)])
def test_lp_pooling(power, window, stride):
    maps, pool = torch.randn(1, 2, 8, 7).double().requires_grad_(), LpPool(power, window, stride)
    torch.testing.assert_close(pool(maps), slow_lp_pool(maps.detach(), power, window, stride))
    assert gradcheck(pool, maps, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("power", [1, 1.5, 2, 4, 32])
def test_lp_pooling_holds_at_zero_and_at_extremes(dtype, power):
    scales = torch.tensor([0, 1e-3, -1, 1e3]).view(1, 4, 1, 1)
    maps = (scales * (torch.rand(2, 4, 5, 5) + 0.1)).to(dtype)
    maps[:, :, 0, 0] = 0
    pooled = LpPool(power, 3, 2)(maps.requires_grad_())
    pooled.sum().backward()
    assert maps.grad.isfinite().all()
    wanted = slow_lp_pool(maps.detach(), power, 3, 2)
    torch.testing.assert_close(pooled.double(), wanted, rtol=0.03, atol=0)


@pytest.mark.parametrize("shape", [(6, 6), (7, 5), (1, 4), (1, 1)])
@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("round_up", [False, True])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_max_pooling_equals_pytorchs_even_at_ties(shape, channels, round_up, device):
    maps = torch.randint(3, (2, channels, *shape), device=device).float()
    maps = maps.contiguous(memory_format=torch.channels_last).requires_grad_()
    ours = MaxPool(round_up=round_up)(maps)
    theirs = F.max_pool2d(maps, [min(2, side) for side in shape], ceil_mode=round_up)
    upstream = torch.randn_like(theirs)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(y, maps, upstream)[0] for y in (ours, theirs)))
    with torch.no_grad():
        assert torch.equal(MaxPool(round_up=round_up)(maps), theirs)


@pytest.mark.parametrize("divisive", [False, True])
@pytest.mark.parametrize("window", [5, 7])
def test_local_normalisation(window, divisive):
    maps = torch.randn(1, 3, 6, 9).double().requires_grad_()
    layer = LocalNormalisation(window, divisive=divisive)
    wanted = slow_normalise(maps[0].detach().numpy(), window, divisive)
    np.testing.assert_allclose(layer(maps)[0].detach(), wanted, atol=1e-5)
    assert gradcheck(layer, maps)


def test_a_flat_map_is_zero_after_subtraction_up_to_its_borders():
    flat = LocalNormalisation(5, divisive=False)(torch.full((1, 2, 6, 6), 3.0))
    assert flat.abs().max() < 1e-5


def test_yuv_contrast_normalisation():
    pixels = torch.rand(1, 3, 8, 8).double().requires_grad_()
    bt601 = [[0.299, 0.587, 0.114], [-0.14713, -0.28886, 0.436], [0.615, -0.51499, -0.10001]]
    yuv = np.einsum("kc,chw->khw", bt601, pixels[0].detach())
    yuv[:1] = slow_normalise(yuv[:1], 7, divisive=True)
    wanted = (yuv - yuv.mean((1, 2), keepdims=True)) / yuv.std((1, 2), keepdims=True)
    np.testing.assert_allclose(YuvContrast()(pixels)[0].detach(), wanted, atol=1e-3)
    assert gradcheck(YuvContrast(), pixels, fast_mode=True)


def test_yuv_contrast_is_finite_on_a_blank_image():
    blank = torch.zeros(1, 3, 8, 8, requires_grad=True)
    YuvContrast()(blank).square().sum().backward()
    assert blank.grad.isfinite().all()


def test_standardising_gives_each_channel_zero_mean_and_unit_variance():
    pixels, layer = torch.rand(20, 3, 4, 5) * torch.rand(3, 1, 1), preprocessing("standardise", 3)
    layer.adapt(pixels)
    wanted = F.batch_norm(pixels, None, None, training=True, eps=1e-6)
    torch.testing.assert_close(layer(pixels), wanted, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("size", "kernel"), [((14, 14), (7, 7)), ((9, 12), (3, 4)), ((6, 7), (6, 2))]
)
def test_the_spectral_convolution_equals_the_direct_one(size, kernel):
    inputs = [
        torch.randn(shape).double().requires_grad_()
        for shape in ((2, 3, *size), (4, 3, *kernel), 4)
    ]
    torch.testing.assert_close(correlate(*inputs), F.conv2d(*inputs))
    assert gradcheck(correlate, inputs, fast_mode=True)


def test_whitening_decorrelates_patches():
    smooth = F.avg_pool2d(torch.randn(50, 3, 12, 12), 3, 1) * 5
    layer = Whitening(3, 2)
    layer.adapt(smooth)
    positive, negative = layer(smooth).transpose(0, 1).flatten(1).chunk(2)
    torch.testing.assert_close(positive.cov(), torch.eye(12), atol=0.02, rtol=0)
    torch.testing.assert_close(negative, -positive)

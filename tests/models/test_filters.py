import numpy as np
import pytest
import torch
from scipy import ndimage

import convnetlab as cnl
from convnetlab.models.modules import first_convolution
from convnetlab.models.nets.filters import BANKS, bank


def impulse(side):
    return np.pad([[1.0]], side // 2)


def assert_same_direction(ours, theirs):
    assert np.vdot(ours.numpy(), theirs) / np.linalg.norm(theirs) == pytest.approx(1, abs=2e-3)


def test_sobel():
    for ours, axis in zip(bank("sobel", 4, 3)[2:], (1, 0), strict=True):
        assert_same_direction(ours, ndimage.sobel(impulse(3), axis, mode="constant"))


def test_gaussian():
    wanted = ndimage.gaussian_filter(impulse(5), 2.5, mode="constant")
    assert_same_direction(bank("gaussian", 4, 5)[2], wanted)


def test_laplacian_of_gaussian():
    wanted = ndimage.gaussian_laplace(impulse(7), 1.75, mode="constant")
    assert_same_direction(bank("log", 4, 7)[2], wanted - wanted.mean())


def test_each_gabor_filter_answers_most_to_its_own_direction():
    y, x = np.mgrid[-4:5, -4:5]
    angles = np.pi * np.arange(4) / 4
    gratings = [np.cos(2 * np.pi * (x * np.cos(a) + y * np.sin(a)) / 9) for a in angles]
    responses = np.einsum("fyx,gyx->fg", bank("gabor", 16, 9)[::4], gratings)
    assert responses.argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", BANKS)
def test_designed_filters_stay_frozen(data, tiny, name):
    run = cnl.fit(data, **tiny, filters=name, l2=0.1, weight_decay=0.1, weight_noise=0.01)
    layer = first_convolution(run.model)
    torch.testing.assert_close(layer.weight, bank(name, 4, 3)[:, None].expand(4, 3, 3, 3) / 3)
    assert not layer.bias.any()


def test_unshared_filters_read_one_channel_each(data, tiny):
    run = cnl.fit(data, **tiny, filters="sobel", shared_filters=False)
    reads = first_convolution(run.model).weight.abs().sum((2, 3)) > 0
    assert reads.nonzero()[:, 1].tolist() == [0, 1, 2, 0]


def test_a_users_filters_outlive_their_file(data, tiny, tmp_path):
    filters = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    np.save("mine.npy", filters)
    cnl.fit(data, **tiny, filters="mine.npy", out="file", report=False)
    cnl.fit(data, **tiny, filters=filters, out="array", report=False)
    (tmp_path / "mine.npy").unlink()
    for run in ("file", "array"):
        assert (first_convolution(cnl.load(run)).weight.detach().numpy() == filters).all()
    with pytest.raises(cnl.InputError, match=r"shape \(4, 3, 3\)"):
        cnl.fit(data, **tiny, filters=filters[:2])

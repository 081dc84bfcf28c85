"""Against Captum, and against nets whose answers are known."""

import pytest
import timm
import torch
import torch.nn.functional as F
from captum import attr
from scipy.stats import spearmanr
from torch import nn

import convnetlab as cnl
from convnetlab.saliency.checks import rank_correlation
from convnetlab.saliency.maps import METHODS

TARGET = torch.tensor([2, 0, 1])


@pytest.fixture
def net():
    net = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)  # in-place ReLUs
    net(torch.rand(8, 3, 64, 64))
    return net.eval()


@pytest.fixture
def pixels():
    return torch.rand(3, 3, 64, 70).requires_grad_()


def assert_same(ours, theirs, tolerance=2e-3):
    assert (ours.dtype, ours.shape) == (torch.float32, theirs.shape)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_gradient(net, pixels):
    assert_same(
        cnl.explain(net, pixels, TARGET), attr.Saliency(net).attribute(pixels, TARGET).amax(1)
    )


def test_loss(net, pixels):
    theirs = attr.Saliency(lambda x: F.cross_entropy(net(x), TARGET, reduction="none"))
    assert_same(cnl.explain(net, pixels, TARGET, method="loss"), theirs.attribute(pixels).amax(1))


def test_the_loss_map_does_not_vanish_for_a_confident_prediction():
    net, pixels = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(1, 3, 2, 2)
    net[1].bias.data[0] = 500
    wanted = (net[1].weight[1] - net[1].weight[0]).view(1, 3, 2, 2).abs().amax(1)
    assert_same(cnl.explain(net, pixels, 0, method="loss"), 1e-3 * wanted)


def test_smoothgrad():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3))
    pixels = torch.rand(3, 3, 5, 5, requires_grad=True)
    tunnel = attr.NoiseTunnel(attr.Saliency(net))
    theirs = tunnel.attribute(pixels, target=TARGET, nt_samples=3000, stdevs=0.3).amax(1)
    assert_same(
        cnl.explain(net, pixels, TARGET, method="smoothgrad", steps=3000, noise=0.3), theirs, 0.02
    )


def test_integrated(net, pixels):
    theirs = attr.IntegratedGradients(net).attribute(pixels, target=TARGET, n_steps=16).sum(1)
    assert_same(cnl.explain(net, pixels, TARGET, method="integrated", steps=16), theirs)


def test_occlusion(net, pixels):
    theirs = attr.Occlusion(net).attribute(pixels, (3, 24, 24), (3, 18, 18), 0.5, TARGET)[:, 0]
    assert_same(cnl.explain(net, pixels, TARGET, method="occlusion", window=24, stride=18), theirs)


@pytest.mark.parametrize("options", [{}, {"layer": "layer2"}])
def test_gradcam(net, pixels, options):
    layer = net.get_submodule(options.get("layer", "layer4"))
    coarse = attr.LayerGradCam(net, layer).attribute(pixels, TARGET, relu_attributions=True)
    theirs = attr.LayerAttribution.interpolate(coarse, (64, 70), "bilinear")[:, 0]
    ours, shown = (
        cnl.explain(net, pixels, TARGET, method="gradcam", **options),
        theirs.flatten(1).any(1),
    )
    assert_same(ours[shown], theirs[shown])
    assert ours.flatten(1).any(1).all()


def test_gradcam_on_a_transformer_reads_the_patches_before_the_last_attention():
    net, pixels = timm.create_model("test_vit", img_size=(48, 64)).eval(), torch.rand(3, 3, 48, 64)
    layer = net.blocks[-1].norm1
    values = attr.LayerActivation(net, layer).attribute(pixels)[:, 1:]
    slopes = attr.LayerGradientXActivation(net, layer, multiply_by_inputs=False).attribute(
        pixels, target=TARGET
    )[:, 1:]
    coarse = (values * slopes.mean(1, keepdim=True)).sum(2).relu().view(3, 1, 3, 4)
    theirs = F.interpolate(coarse, (48, 64), mode="bilinear")[:, 0]
    ours, shown = cnl.explain(net, pixels, TARGET, method="gradcam"), theirs.flatten(1).any(1)
    assert_same(ours[shown], theirs[shown])
    assert ours.flatten(1).any(1).all()


@pytest.fixture(scope="module")
def spot():
    """Images whose class is the colour of one spot, near the top right."""
    labels, images = (
        torch.arange(240) % 2,
        torch.rand(240, 3, 32, 32, generator=torch.Generator()) / 4,
    )
    images[torch.arange(240), labels, 5:11, 21:27] = 1
    parts = {"train": slice(192), "test": slice(192, None)}
    return cnl.load_data(
        {
            f"{k}_{split}": v[rows]
            for split, rows in parts.items()
            for k, v in (("x", images), ("y", labels))
        }
    )


@pytest.fixture(scope="module")
def spotter(spot):
    return cnl.fit(spot, model="lenet", kernels=3, keep_size=True, size=24, crop=22, tta=True).model


@pytest.mark.parametrize("method", METHODS)
def test_every_map_finds_the_spot_through_resizing_and_cropping(spot, spotter, method):
    mean = cnl.explain(spotter, spot.test.images[:8], method=method).abs().mean(0)
    row, column = divmod(int(mean.argmax()), 32)
    assert 3 <= row <= 13
    assert 19 <= column <= 29


def test_a_good_map_beats_a_random_one_and_depends_on_the_weights(spot, spotter):
    check = cnl.check_maps(spotter, spot.test.images[:16], method="occlusion")
    assert check.deletion[0] == pytest.approx(check.insertion[-1]) == pytest.approx(1, abs=0.1)
    assert check.deletion[2] < check.random_deletion[2] - 0.2
    assert check.insertion[2] > check.random_insertion[2] + 0.2
    assert check.similarity_when_randomised < 0.9


def test_rank_correlation_is_spearmans():
    first, second = torch.randint(9, (2, 1, 5, 5)).float()
    wanted = spearmanr(first.flatten(), second.flatten()).statistic
    assert rank_correlation(first, second) == pytest.approx(wanted)


def test_the_class_image_of_a_linear_model_is_its_weights():
    net = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    wanted = (0.5 + net[1].weight[1].detach() / 0.25).clamp(0, 1).view(3, 4, 4)
    found = cnl.class_image(net, 1, penalty=0.25, shape=(3, 4, 4))
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


def test_probes_and_ensembles_are_explained_and_attacked_like_any_model(data, local_backbone):
    runs = [cnl.fit(data, **local_backbone(name)) for name in ("test_vit", "test_resnet")]
    for model in (runs[0].model, cnl.ensemble(runs).model):
        for method in METHODS:
            maps = cnl.explain(model, data.test.images[:2], method=method)
            assert maps.shape == (2, 16, 16)
            assert (maps.flatten(1).std(1) > 0).all()
        assert cnl.attack(model, data.test.images, eps=0.2).success.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gradcma"}, "Did you mean 'gradcam'"),
        ({"method": "gradcam"}, "needs a ConvNet"),
        ({"steps": 3}, "no option 'steps'"),
        ({"method": "integrated", "steps": 0}, "steps = 0"),
        ({"target": "cat"}, "no class names"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(cnl.InputError, match=message):
        cnl.explain(
            nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(1, 3, 2, 2), **options
        )

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import convnetlab as cnl
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.models.inference.stem import restack_stem
from convnetlab.tasks.single_label import SingleLabel


def with_statistics(net):
    net.train()(3 * torch.rand(8, 3, 32, 32))
    return net.eval()


def normed(norm):
    return nn.Sequential(norm(nn.Conv2d(3, 3, 32)), nn.BatchNorm2d(3), nn.Flatten())


class Skips(nn.Module):
    """Its convolution's output is read beside the normalisation, so folding would be wrong."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        self.maps = maps = self.convolution(x)  # as people keep them, to look at later
        return (self.norm(maps).tanh() + maps).mean((2, 3))


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.dense = nn.Conv2d(3, 4, 3), nn.Linear(4 * 30 * 30, 3)
        self.norm, self.relu = nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.dense(self.relu(self.norm(self.convolution(x))).view(len(x), -1))


@pytest.mark.parametrize(
    ("make", "folds"),
    [
        (lambda: timm.create_model("test_resnet"), True),
        (lambda: timm.create_model("test_efficientnet"), True),
        (lambda: normed(nn.utils.spectral_norm), False),
        (lambda: normed(nn.utils.parametrizations.weight_norm), False),
        (Skips, False),
        (Views, False),
    ],
)
def test_gradients_equal_plain_autograds(make, folds):
    net, pixels = with_statistics(make()), torch.rand(3, 3, 32, 32, requires_grad=True)
    classes, engine = torch.tensor([0, 2, 1]), GradientEngine(net, pixels.detach())
    [wanted] = torch.autograd.grad(class_score(net(pixels), classes).sum(), pixels)
    found = engine.gradient(pixels, class_score, classes)[1]
    assert (found - wanted).norm() < 1e-3 * wanted.norm()
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in engine.model.modules()) != folds


@pytest.mark.parametrize(
    ("kernel", "padding"), [(7, 3), (3, 1), (3, 0), (2, 0), (4, 1), ((3, 5), (0, 2))]
)
def test_a_restacked_stem_gives_the_same_values(kernel, padding):
    net, pixels = nn.Sequential(nn.Conv2d(3, 4, kernel, 2, padding)), torch.rand(2, 3, 13, 16)
    wanted = net(pixels)
    restack_stem(net)
    assert not isinstance(net[0], nn.Conv2d)
    torch.testing.assert_close(net(pixels), wanted)


def test_the_log_odds_are_the_cross_entropy_before_its_softplus():
    logits, classes = torch.randn(5, 4), torch.randint(4, (5,))
    wanted = F.cross_entropy(logits, classes, reduction="none")
    torch.testing.assert_close(
        F.softplus(SingleLabel(tuple("abcd")).log_odds_against(logits, classes)), wanted
    )


USES = {
    "explain": lambda net, x: cnl.explain(net, x),
    "gradcam": lambda net, x: cnl.explain(net, x, method="gradcam"),
    "check": lambda net, x: cnl.check_maps(net, x),
    "attack": lambda net, x: cnl.attack(net, x, steps=2),
    "fool": lambda net, x: cnl.fool(net, 1, start=x[0], steps=2),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_and_its_input_are_left_as_they_were(use, mode):
    net = Views().double().train()
    before, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with mode():
        pixels = torch.rand(2, 3, 32, 32, generator=torch.Generator())
        use(net, pixels)
        assert torch.equal(pixels, torch.rand(2, 3, 32, 32, generator=torch.Generator()))
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0, check_stride=True)
    assert all(m.training and not (m._forward_hooks or m._forward_pre_hooks) for m in net.modules())
    assert all(p.requires_grad and p.grad is None for p in net.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)

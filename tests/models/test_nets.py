import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import convnetlab as cnl
from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.cost import equal_mlp, layer_costs
from convnetlab.models.nets.fastnet import Whitening
from convnetlab.models.registry import NETS

BUILT_IN = [name for name in NETS if name != "custom"]
COLOUR = Shape(3, 32, 32)


def build(shape=COLOUR, classes=10, **settings):
    return cnl.Recipe(**settings).net.build(shape, classes)


@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.parametrize("shape", [Shape(1, 1, 1), Shape(1, 8, 8), Shape(3, 5, 41), COLOUR])
def test_every_net_takes_every_shape_and_every_weight_learns(model, shape):
    net = build(shape, classes=2, model=model)
    logits = net(torch.rand(3, *shape))
    assert logits.shape == (3, 2)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.requires_grad)


def test_fastnets_shape_with_patterns_rounding_up_and_shortcuts():
    net = build(widths=[8, 16], kernels=[3, 3], patterns=5, round_up=True, residual=True)
    wanted = [10 * 30**2, 8 * 30**2, *[8 * 15**2] * 2, 16 * 15**2, *[16 * 8**2] * 2, 10]
    assert [cost.neurons for cost in layer_costs(net, COLOUR)] == wanted


def test_shortcuts_refuse_a_kernel_that_would_grow_the_maps():
    with pytest.raises(cnl.InputError, match="odd kernel"):
        build(residual=True, kernels=[3, 2])


def test_whitening_keeps_the_strongest_patterns_at_unit_variance():
    pixels = torch.randn(500, 3, 6, 6) * torch.tensor([0.1, 3, 1]).view(3, 1, 1)
    layer = Whitening(3, kernel=2, patterns=4)
    layer.adapt(pixels)
    outputs = layer(pixels)[:, :4].transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs.cov(), torch.eye(4), atol=0.01, rtol=0)
    assert layer.weight[:, 1].norm() > 0.99 * layer.weight.norm()


@pytest.mark.parametrize(("branch", "features"), [(True, 8448), (False, 8192)])
def test_multistage_has_the_published_shape(branch, features):
    costs = layer_costs(build(model="multistage", branch=branch), COLOUR)
    assert [cost.neurons for cost in costs] == [16 * 28 * 28, 512 * 8 * 8, 20, 10]
    assert costs[2].parameters == (features + 1) * 20


def test_multistage_padding_and_groups():
    first, second, *_ = layer_costs(build(model="multistage", padding=2, groups=4), COLOUR)
    assert (first.neurons, second.parameters) == (16 * 32 * 32, 512 * (4 * 7 * 7 + 1))


@pytest.mark.parametrize("normalisation", ["subtractive", "divisive"])
def test_gradcheck_through_the_branch(normalisation):
    settings = {"widths": [2, 3], "kernels": [3], "hidden": [4], "branch_size": 3}
    net = build(
        Shape(1, 12, 12), model="multistage", normalisation=normalisation, **settings
    ).double()
    names, weights = zip(*net.named_parameters(), strict=True)

    def forward(pixels, *values):
        return functional_call(net, dict(zip(names, values, strict=True)), pixels)

    pixels = torch.randn(1, 1, 12, 12).double().requires_grad_()
    assert torch.autograd.gradcheck(forward, (pixels, *weights))


def test_fivelayer_equals_the_plain_definition():
    net, blocks = build(model="fivelayer"), []
    for channels, width in [(3, 32), (32, 32), (32, 64)]:
        blocks += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    dense = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10))
    plain = nn.Sequential(nn.Sequential(*blocks), dense)
    plain.load_state_dict(dict(zip(plain.state_dict(), net.state_dict().values(), strict=True)))
    pixels = torch.rand(2, *COLOUR)
    torch.testing.assert_close(net(pixels), dense(plain[0](pixels).movedim(1, 3).flatten(1)))


@pytest.mark.parametrize("model", ["mlp", "lenet", "fastnet"])
def test_multiply_adds_equal_pytorchs_count(model):
    net = build(model=model).eval()
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(1, *COLOUR))
    assert 2 * sum(c.multiply_adds for c in layer_costs(net, COLOUR)) == counter.get_total_flops()


def test_the_mlp_of_equal_neurons():
    shape = Shape(1, 12, 12)
    mlp = equal_mlp(
        build(shape, model="lenet", widths=[2, 3], kernels=[3], hidden=[7]), shape, "relu"
    )
    widths = [layer.out_features for layer in mlp if isinstance(layer, nn.Linear)]
    assert widths == [2 * 10 * 10, 3 * 3 * 3, 7, 10]


def test_an_mlp_too_large_for_memory_is_counted_and_refused():
    shape, inputs, first = Shape(3, 512, 512), 3 * 512 * 512, 16 * 512 * 512
    net = build(shape, classes=2, model="lenet", widths=[16], keep_size=True, hidden=[])
    with pytest.raises(cnl.InputError, match=f"{(inputs + 1) * first + (first + 1) * 2:,} param"):
        equal_mlp(net, shape, "relu")

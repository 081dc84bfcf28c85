import pytest
import torch
from torch import nn

from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.regularisers.base import RegulariserContext
from convnetlab.training.regularisers.network import Dropout, Penalty, WeightNoise, drop


@pytest.fixture
def context():
    net = nn.Sequential(
        nn.Conv2d(1, 2, 1).requires_grad_(False),
        nn.Conv2d(2, 8, 1),
        nn.BatchNorm2d(8),
        nn.Flatten(),
        nn.Linear(8 * 9, 200),
        nn.Linear(200, 2),
    )
    return RegulariserContext(net, SingleLabel(("a", "b")), torch.Generator().manual_seed(0))


WEIGHTS = {"1.weight", "4.weight", "5.weight"}


def snapshot(net):
    return {name: value.detach().clone() for name, value in net.named_parameters()}


def changed(net, before):
    return {name for name, value in net.named_parameters() if not torch.equal(value, before[name])}


def test_penalties_pull_on_weights_only(context):
    Penalty(l1=0.3, l2=0.7).penalty(context).backward()
    for name, value in context.net.named_parameters():
        wanted = 0.3 * value.sign() + 0.7 * value if name in WEIGHTS else None
        torch.testing.assert_close(value.grad, wanted)


def test_weight_noise_after_an_update_stays(context):
    noise, before = WeightNoise(weight_noise=0.1), snapshot(context.net)
    with noise.during_step(context):
        assert not changed(context.net, before)
    noise.after_update(context)
    assert changed(context.net, before) == WEIGHTS
    assert (context.net[4].weight - before["4.weight"]).std().item() == pytest.approx(0.1, rel=0.03)


def test_weight_noise_in_the_forward_pass_goes_again(context):
    noise, before = (
        WeightNoise(weight_noise=0.1, weight_noise_mode="forward"),
        snapshot(context.net),
    )
    with noise.during_step(context):
        assert changed(context.net, before) == WEIGHTS
    noise.after_update(context)
    assert not changed(context.net, before)


def test_dropout_is_inverted_and_its_setting_is_the_share_dropped():
    values = drop(torch.ones(100_000), 0.2, torch.Generator().manual_seed(0))
    assert values.unique().tolist() == [0, 1.25]
    assert (values == 0).float().mean() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize(
    ("dropout", "layers"), [(Dropout(dropout=0.5), {5}), (Dropout(conv_dropout=0.5), {1, 4})]
)
def test_where_dropout_acts(context, dropout, layers):
    with_zeros = set()

    def look(layer, inputs, _):
        if (inputs[0] == 0).any():
            with_zeros.add(list(context.net).index(layer))

    for layer in context.net:
        layer.register_forward_hook(look)
    with dropout.during_step(context):
        context.net(torch.randn(4, 1, 3, 3))
    assert with_zeros == layers
    with_zeros.clear()
    context.net(torch.randn(4, 1, 3, 3))
    assert not with_zeros


def test_gradcheck_through_dropout_with_a_fixed_seed(context):
    def forward(inputs):
        context.generator.manual_seed(0)
        with Dropout(dropout=0.5, conv_dropout=0.3).during_step(context):
            return context.net(inputs)

    context.net.double()
    assert torch.autograd.gradcheck(forward, torch.randn(2, 1, 3, 3).double().requires_grad_())

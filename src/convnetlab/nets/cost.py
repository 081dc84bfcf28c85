"""What a net costs, by layer."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from convnetlab.classifier import evaluating
from convnetlab.device import free_host_bytes
from convnetlab.errors import TooLargeError
from convnetlab.nets.base import Activation, Shape
from convnetlab.nets.classic import MLP

_BYTES_A_PARAMETER = 20  # the value, its gradient, two moments and a bf16 copy of the first two


class LayerCost(NamedTuple):
    """For one image."""

    name: str
    parameters: int
    neurons: int
    multiply_adds: int


@torch.no_grad()
def layer_costs(net: nn.Module, shape: Shape) -> list[LayerCost]:
    """The cost of each convolution and dense layer, in the order in which they run."""
    costs = []

    def count(name: str, layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        parameters = sum(parameter.numel() for parameter in layer.parameters())
        neurons = output.numel()
        costs.append(LayerCost(name, parameters, neurons, neurons * layer.weight[0].numel()))

    with ExitStack() as hooks, evaluating(net):
        for name, layer in net.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(count, name)))
        net(next(net.parameters()).new_zeros(1, *shape))
    return costs


def equal_mlp(net: nn.Module, shape: Shape, activation: Activation) -> nn.Module:
    """An MLP with as many neurons in each layer as `net` has."""
    neurons = [cost.neurons for cost in layer_costs(net, shape)]
    parameters = sum((inputs + 1) * width for inputs, width in pairwise([prod(shape), *neurons]))
    needed, free = parameters * _BYTES_A_PARAMETER, free_host_bytes()
    if needed > free:
        raise TooLargeError(
            f"The MLP of equal neurons has {parameters:,} parameters. Training it takes "
            f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free."
        )
    return MLP(hidden=tuple(neurons[:-1]), activation=activation).build(shape, neurons[-1])

"""A net's parameters, multiply-adds and memory, and the checks that refuse too large a net."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from convnetlab.models.modules import evaluating
from convnetlab.models.nets.base import Activation, Shape
from convnetlab.models.nets.classic import MLP
from convnetlab.utils.device import Hardware, free_host_bytes
from convnetlab.utils.errors import TooLargeError
from convnetlab.utils.pixels import Size

_BYTES_PER_PARAMETER = 20  # the value, its gradient, two moments and a bf16 copy of the first two
_BYTES_PER_NEURON = {True: 8, False: 14}  # in bf16 or not: what a step keeps for its backward pass

_LENGTHS = "kernels", "norm_windows", "padding", "crop_padding"  # settings that are in pixels
_ALWAYS_ALLOWED_LENGTH = 15  # so that usual settings work on the tiniest images


class LayerCost(NamedTuple):
    """One layer's cost for one image."""

    name: str
    parameters: int
    neurons: int
    multiply_adds: int


@torch.no_grad()
def layer_costs(net: nn.Module, shape: Shape) -> list[LayerCost]:
    """Measure the cost of each convolution and dense layer, in the order in which they run."""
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


@contextmanager
def refusing_too_many_weights() -> Iterator[None]:
    """Raise an error if the layers built in this block would not fit in memory for training.

    Weights are counted as layers are made, which is before their memory is first touched.
    """
    count, free = 0, free_host_bytes()
    refusal = (
        f"This net has too many weights for the {free / 1e9:.1f} GB of memory that is free. "
        "Make its layers narrower, or set a smaller size."
    )

    def add(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        nonlocal count
        count += 0 if parameter is None else parameter.numel()
        if count * _BYTES_PER_PARAMETER > free:
            raise TooLargeError(refusal)

    with register_module_parameter_registration_hook(add):
        try:
            yield
        except RuntimeError as error:
            if "allocate memory" in str(error) or "overflow" in str(error):
                raise TooLargeError(refusal) from None
            raise


def check_lengths(settings: Mapping[str, Any], size: Size) -> None:
    """Refuse kernels and margins beyond the images' size, which spend minutes on padding."""
    limit = max(*size, _ALWAYS_ALLOWED_LENGTH)
    for name in _LENGTHS:
        value = settings.get(name, 0)
        if max(value if isinstance(value, list) else [value]) > limit:
            raise TooLargeError(
                f"{name}={value} is too large for images of {size[0]}×{size[1]} pixels. "
                f"Set at most {limit}."
            )


def check_batch(net: nn.Module, shape: Shape, batch: int, hardware: Hardware) -> None:
    """Refuse a batch size whose training step would run out of memory."""
    neurons = prod(shape) + sum(cost.neurons for cost in layer_costs(net, shape))
    per_image, free = neurons * _BYTES_PER_NEURON[hardware.bf16], hardware.free_bytes()
    if batch * per_image > free:
        safe_batch = free // per_image // 2
        remedy = f"batch_size={safe_batch}" if safe_batch > 1 else "a smaller size"
        raise TooLargeError(
            f"A batch of {batch:,} images needs about {batch * per_image / 1e9:,.1f} GB of "
            f"memory, and {free / 1e9:.1f} GB is free. Set {remedy}."
        )


def equal_mlp(net: nn.Module, shape: Shape, activation: Activation) -> nn.Module:
    """Build an MLP with as many neurons in each layer as `net` has."""
    neurons = [cost.neurons for cost in layer_costs(net, shape)]
    parameters = sum((inputs + 1) * width for inputs, width in pairwise([prod(shape), *neurons]))
    needed, free = parameters * _BYTES_PER_PARAMETER, free_host_bytes()
    if needed > free:
        raise TooLargeError(
            f"The MLP of equal neurons has {parameters:,} parameters. Training it takes "
            f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free."
        )
    return MLP(hidden=tuple(neurons[:-1]), activation=activation).build(shape, neurons[-1])

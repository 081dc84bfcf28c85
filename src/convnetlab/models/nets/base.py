"""The base class of architectures, and the layers and helpers that nets share."""

from contextlib import ExitStack, suppress
from math import sqrt
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from convnetlab.models.modules import evaluating
from convnetlab.utils.device import full_precision
from convnetlab.utils.pixels import Size
from convnetlab.utils.settings import Settings

Activation = Literal["relu", "gelu", "silu", "hardswish", "tanh", "sigmoid"]
ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}

_LARGEST_SIDE = 64


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


class Architecture(Settings):
    """A kind of net, which `build` makes. Its fields are settings of a recipe."""

    any_size: ClassVar[bool] = False
    """Whether one built net takes images of every size."""

    @property
    def is_trained(self) -> bool:
        """Whether it starts from weights that were learned elsewhere."""
        return False

    @property
    def size_step(self) -> int:
        """The number of pixels of which the sides of its input should be multiples."""
        return 1

    def build(self, shape: Shape, classes: int) -> nn.Module:
        raise NotImplementedError

    def natural_size(self, size: Size) -> Size:
        """Choose the input size for images of this size, if the recipe names none."""
        shrink = min(1, _LARGEST_SIDE / sqrt(size[0] * size[1]))
        return max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))


class Adaptive(nn.Module):
    """A layer that takes its constants from the training images, before training starts."""

    def adapt(self, inputs: Tensor) -> None:
        raise NotImplementedError


class Head(nn.Linear):
    """The output layer, run without autocast: bf16 logits are too coarse to rank close classes."""

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            return super().forward(features.to(self.weight.dtype))


class Flatten(nn.Module):
    """A flatten layer in the order of channels-last memory, which needs no copy."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


@torch.no_grad()
def adapt(net: nn.Module, pixels: Tensor) -> None:
    """Fit each adaptive layer to its own input, in one pass that stops after the last of them."""
    pending = [layer for layer in net.modules() if isinstance(layer, Adaptive)]

    def adapt_next(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        pending.pop(0).adapt(inputs[0])
        if not pending:
            raise _StopForward

    with ExitStack() as stack:
        stack.enter_context(evaluating(net))
        stack.enter_context(suppress(_StopForward))
        for layer in pending:
            stack.enter_context(layer.register_forward_pre_hook(adapt_next))
        if pending:
            net(pixels)


class _StopForward(Exception):
    pass


@torch.no_grad()
def shape_after(layers: nn.Module, shape: Shape) -> Shape:
    """Find the output shape of `layers` by running them on one blank image."""
    with evaluating(layers):
        return Shape(*layers(torch.zeros(1, *shape)).shape[1:])


def dense_layers(
    features: int, hidden: tuple[int, ...], classes: int, activation: Activation
) -> list[nn.Module]:
    """Build the hidden layers with their activations, and the output layer."""
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(features, width), ACTIVATIONS[activation]()]
        features = width
    return [*layers, Head(features, classes)]


def per_stage(name: str, values: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """Expand a setting to one value for each stage, from as many or from a single one."""
    if len(values) not in {1, stages}:
        raise ValueError(f"{name} needs one value, or one for each of the {stages} widths")
    return values * (stages // len(values))

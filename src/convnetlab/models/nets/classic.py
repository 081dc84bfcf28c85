"""The multilayer perceptron and LeNet."""

from math import prod
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import nn

from convnetlab.models.nets.base import (
    ACTIVATIONS,
    Activation,
    Architecture,
    Flatten,
    Shape,
    dense_layers,
    per_stage,
    shape_after,
)
from convnetlab.models.nets.pooling import MaxPool
from convnetlab.models.nets.spectral import SpectralConv2d
from convnetlab.utils.settings import Sizes


class MLP(Architecture):
    hidden: Sizes = (512, 256)
    activation: Activation = "relu"

    def build(self, shape: Shape, classes: int) -> nn.Module:
        dense = dense_layers(prod(shape), self.hidden, classes, self.activation)
        return nn.Sequential(Flatten(), *dense)


class LeNet(Architecture):
    """Stages of convolution, max pooling and activation, then dense layers.

    Pooling first gives the same result for a rising activation, from a quarter of the values.
    """

    widths: Annotated[Sizes, Field(min_length=1)] = (16, 32)
    kernels: Sizes = (5,)
    keep_size: bool = False
    """Pad each convolution with zeros, so that only pooling shrinks the maps."""
    hidden: Sizes = (128,)
    activation: Activation = "relu"

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        per_stage("kernels", self.kernels, len(self.widths))
        return self

    def build(self, shape: Shape, classes: int) -> nn.Module:
        layers: list[nn.Module] = []
        kernels = per_stage("kernels", self.kernels, len(self.widths))
        for width, kernel in zip(self.widths, kernels, strict=True):
            stage = nn.Sequential(
                convolution(shape, width, kernel, padding=kernel // 2 if self.keep_size else 0),
                MaxPool(),
                ACTIVATIONS[self.activation](),
            )
            layers += stage
            shape = shape_after(stage, shape)
        dense = dense_layers(prod(shape), self.hidden, classes, self.activation)
        return nn.Sequential(*layers, Flatten(), *dense)


def convolution(shape: Shape, width: int, kernel: int, padding: int, groups: int = 1) -> nn.Conv2d:
    """Build a convolution, padded to keep the map's size if the kernel would cover all of it."""
    too_small = min(shape.height, shape.width) + 2 * padding <= kernel
    padding = kernel // 2 if too_small else padding
    return SpectralConv2d(shape.channels, width, kernel, padding=padding, groups=groups)

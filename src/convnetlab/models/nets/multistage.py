"""The multi-stage ConvNet of Sermanet, Chintala and LeCun (2012), arXiv:1204.3968."""

from math import prod
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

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
from convnetlab.models.nets.classic import convolution
from convnetlab.models.nets.normalisation import LocalNormalisation
from convnetlab.models.nets.pooling import LpPool
from convnetlab.utils.settings import Sizes


class MultiStage(Architecture):
    """Two stages with Lp pooling. With `branch`, the dense layers read the first stage too."""

    widths: Annotated[Sizes, Field(min_length=2, max_length=2)] = (16, 512)
    kernels: Sizes = (5, 7)
    groups: PositiveInt = 1
    """Each map of the second stage reads one of this many groups of the first stage's maps."""
    padding: NonNegativeInt = 0
    """Zeros around the input."""
    activation: Activation = "tanh"
    pool_power: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 4
    pool_size: PositiveInt = 2
    pool_stride: PositiveInt = 2
    normalisation: Literal["subtractive", "divisive", "none"] = "subtractive"
    """`divisive` subtracts the local mean and then divides by the local deviation."""
    norm_windows: Sizes = (5, 7)
    branch: bool = True
    branch_size: PositiveInt = 5
    branch_stride: PositiveInt = 3
    hidden: Sizes = (20,)

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        per_stage("kernels", self.kernels, 2)
        per_stage("norm_windows", self.norm_windows, 2)
        if any(width % self.groups for width in self.widths):
            raise ValueError("groups must divide both widths")
        return self

    def build(self, shape: Shape, classes: int) -> nn.Module:
        first = self._stage(0, shape, self.padding, groups=1)
        middle = shape_after(first, shape)
        paths = [self._stage(1, middle, padding=0, groups=self.groups)]
        if self.branch:
            paths.append(LpPool(self.pool_power, self.branch_size, self.branch_stride))
        features = sum(prod(shape_after(path, middle)) for path in paths)
        dense = dense_layers(features, self.hidden, classes, self.activation)
        return nn.Sequential(first, Branches(nn.Sequential(p, Flatten()) for p in paths), *dense)

    def _stage(self, number: int, shape: Shape, padding: int, groups: int) -> nn.Module:
        kernel = per_stage("kernels", self.kernels, 2)[number]
        stage = nn.Sequential(
            convolution(shape, self.widths[number], kernel, padding, groups),
            ACTIVATIONS[self.activation](),
            LpPool(self.pool_power, self.pool_size, self.pool_stride),
        )
        if self.normalisation != "none":
            window = per_stage("norm_windows", self.norm_windows, 2)[number]
            stage.append(LocalNormalisation(window, divisive=self.normalisation == "divisive"))
        return stage


class Branches(nn.ModuleList):
    """Parallel paths on one input, whose outputs are concatenated."""

    def forward(self, maps: Tensor) -> Tensor:
        outputs = [path(maps) for path in reversed(self)]  # Grad-CAM reads the last to run
        return torch.cat(outputs[::-1], 1)

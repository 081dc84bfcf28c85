"""The default net for training from scratch, after Jordan (2024), arXiv:2404.00498."""

from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from convnetlab.models.nets.base import ACTIVATIONS, Activation, Adaptive, Architecture, Head, Shape
from convnetlab.models.nets.pooling import GlobalMaxPool, MaxPool
from convnetlab.utils.errors import TooLargeError
from convnetlab.utils.pixels import Size
from convnetlab.utils.settings import Sizes

_MAX_VALUES_TO_WHITEN = 1024  # the work grows with their square, and then their cube
_SMALLEST_SIDE = 17  # the least that leaves a map of 2×2 after three blocks


class FastNet(Architecture):
    """A whitening layer, blocks of convolutions with batch norm, and global max pooling."""

    any_size = True

    widths: Annotated[Sizes, Field(min_length=1)] = (32, 96, 128)
    """One block for each. A block halves the size of the maps."""
    kernels: Annotated[Sizes, Field(min_length=2, max_length=2)] = (2, 3)
    """The kernel sizes of the whitening layer and of the blocks."""
    activation: Activation = "silu"
    patterns: NonNegativeInt = 0
    """The whitening layer keeps only this many principal components. Zero means all."""
    round_up: bool = False
    """Pooling keeps an odd last row and column."""
    residual: bool = False
    """A block gets a third convolution, and a shortcut around the last two."""

    @model_validator(mode="after")
    def _check_shortcuts(self) -> Self:
        if self.residual and self.kernels[1] % 2 == 0:
            raise ValueError("residual needs an odd kernel in the blocks")
        return self

    def natural_size(self, size: Size) -> Size:
        height, width = super().natural_size(size)
        return max(height, _SMALLEST_SIDE), max(width, _SMALLEST_SIDE)

    def build(self, shape: Shape, classes: int) -> nn.Module:
        kernel = min(self.kernels[0], shape.height, shape.width)
        whitening = Whitening(shape.channels, kernel, self.patterns)
        layers: list[nn.Module] = [whitening, ACTIVATIONS[self.activation]()]
        channels = whitening.out_channels
        for width in self.widths:
            layers += self._conv_layers(channels, width, MaxPool(round_up=self.round_up))
            rest = self._conv_layers(width, width)
            layers += [Residual(*rest, *self._conv_layers(width, width))] if self.residual else rest
            channels = width
        head = Head(channels, classes, bias=False)
        nn.init.normal_(head.weight, std=1 / channels)
        return nn.Sequential(*layers, GlobalMaxPool(), head)

    def _conv_layers(self, channels: int, width: int, *pooling: nn.Module) -> list[nn.Module]:
        convolution = _convolution(channels, width, self.kernels[1])
        return [convolution, *pooling, _normalisation(width), ACTIVATIONS[self.activation]()]


class Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class Whitening(nn.Conv2d, Adaptive):
    """A frozen convolution that decorrelates patches. Each filter comes with its negative."""

    def __init__(self, channels: int, kernel: int, patterns: int = 0) -> None:
        values = channels * kernel**2
        super().__init__(channels, 2 * min(values, patterns or values), kernel, bias=False)
        self.requires_grad_(False)

    def adapt(self, inputs: Tensor) -> None:
        kernel = self.weight.shape[-1]
        if (values := self.weight[0].numel()) > _MAX_VALUES_TO_WHITEN:
            raise TooLargeError(
                f"Patches of {kernel}×{kernel} pixels have {values:,} values, too many to whiten. "
                "Make the first of kernels smaller."
            )
        windows = inputs.unfold(2, kernel, 1).unfold(3, kernel, 1)
        patches = windows.permute(1, 4, 5, 0, 2, 3).flatten(3).flatten(0, 2).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions.T / (variances[:, None] + 5e-4).sqrt())[-self.out_channels // 2 :]
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))


def _convolution(channels: int, width: int, kernel: int) -> nn.Conv2d:
    """Build a convolution that starts as the identity, as far as its shape allows."""
    convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False)
    nn.init.dirac_(convolution.weight[:channels])
    return convolution


def _normalisation(width: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(width, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer

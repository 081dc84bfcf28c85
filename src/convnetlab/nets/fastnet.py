"""The default net for training from scratch, after Jordan (2024), arXiv:2404.00498."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from convnetlab.nets.base import ACTIVATIONS, Activation, Adaptive, Head, Net, Shape
from convnetlab.nets.pooling import GlobalMaxPool, MaxPool
from convnetlab.pixels import Size
from convnetlab.settings import Sizes

_SMALLEST_SIDE = 17  # the least that leaves a map of 2×2 after three blocks


class FastNet(Net):
    any_size = True

    widths: Annotated[Sizes, Field(min_length=1)] = (32, 96, 128)
    """One block for each. A block halves the size of the maps."""
    kernels: Annotated[Sizes, Field(min_length=2, max_length=2)] = (2, 3)
    """Of the whitening layer, and of the blocks."""
    activation: Activation = "silu"

    def natural_size(self, size: Size) -> Size:
        height, width = super().natural_size(size)
        return max(height, _SMALLEST_SIDE), max(width, _SMALLEST_SIDE)

    def build(self, shape: Shape, classes: int) -> nn.Module:
        activation, kernel = ACTIVATIONS[self.activation], self.kernels[1]
        whitening = Whitening(shape.channels, min(self.kernels[0], shape.height, shape.width))
        layers: list[nn.Module] = [whitening, activation()]
        channels = whitening.out_channels
        for width in self.widths:
            layers += [_convolution(channels, width, kernel), MaxPool()]
            layers += [_normalisation(width), activation()]
            layers += [_convolution(width, width, kernel), _normalisation(width), activation()]
            channels = width
        head = Head(channels, classes, bias=False)
        nn.init.normal_(head.weight, std=1 / channels)
        return nn.Sequential(*layers, GlobalMaxPool(), head)


class Whitening(nn.Conv2d, Adaptive):
    """A frozen convolution that decorrelates patches. Each filter comes with its negative."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__(channels, 2 * channels * kernel**2, kernel, bias=False)
        self.requires_grad_(False)

    def adapt(self, inputs: Tensor) -> None:
        patches = F.unfold(inputs, self.weight.shape[-1]).transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = directions.T / (variances[:, None] + 5e-4).sqrt()
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))


def _convolution(channels: int, width: int, kernel: int) -> nn.Conv2d:
    """Starts as the identity, as far as its shape allows."""
    convolution = nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False)
    nn.init.dirac_(convolution.weight[:channels])
    return convolution


def _normalisation(width: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(width, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer

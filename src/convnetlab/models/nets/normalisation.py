"""Normalisation of pixels and of maps. It is part of the model, so gradients reach the pixels."""

from typing import Literal

import torch
from torch import Tensor, nn

from convnetlab.models.nets.base import Adaptive
from convnetlab.models.nets.pooling import gaussian
from convnetlab.utils.device import at_least_fp32, full_precision
from convnetlab.utils.pixels import LUMA, channels_last

Preprocess = Literal["standardise", "yuv-lcn", "none"]

_VARIANCE_FLOOR = 1e-6  # keeps values and gradients finite where an image is flat


def preprocessing(kind: Preprocess, channels: int) -> nn.Module:
    """Build the first layer that the setting `preprocess` names."""
    if kind == "standardise":
        return AdaptiveStandardise([0.0] * channels, [1.0] * channels)
    return YuvContrast() if kind == "yuv-lcn" else nn.Identity()


class Standardise(nn.Module):
    """(pixels − mean) / deviation, with a mean and a deviation for each channel."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: list[float], deviation: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("deviation", torch.tensor(deviation))

    def forward(self, pixels: Tensor) -> Tensor:
        # Constants that span a whole row let the CPU vectorise, which three channels do not.
        row = (1, len(self.mean), 1, pixels.shape[3])
        gain, offset = (
            channels_last(values.view(1, -1, 1, 1).expand(row))
            for values in (1 / self.deviation, -self.mean / self.deviation)
        )
        return torch.addcmul(offset, pixels, gain)


class AdaptiveStandardise(Standardise, Adaptive):
    """A `Standardise` whose mean and deviation come from the training images."""

    def adapt(self, inputs: Tensor) -> None:
        variance, mean = torch.var_mean(inputs, (0, 2, 3))
        self.mean.copy_(mean)
        self.deviation.copy_((variance + _VARIANCE_FLOOR).sqrt())


class LocalNormalisation(nn.Module):
    """Local contrast normalisation (Jarrett et al. 2009).

    It subtracts the Gaussian-weighted mean of the neighbourhood, taken across all maps. If
    `divisive`, it then divides by the local deviation or, where that is smaller, by the image's
    mean deviation, so that flat regions are not blown up.
    """

    def __init__(self, window: int, *, divisive: bool) -> None:
        super().__init__()
        self.window, self.divisive = window, divisive

    def forward(self, maps: Tensor) -> Tensor:
        centred = maps - self._local_mean(maps)
        if not self.divisive:
            return centred
        deviation = (self._local_mean(centred.square()) + _VARIANCE_FLOOR).sqrt()
        return centred / torch.maximum(deviation, deviation.mean((2, 3), keepdim=True))

    def _local_mean(self, maps: Tensor) -> Tensor:
        across = at_least_fp32(maps.sum(1, keepdim=True)) / maps.shape[1]
        with full_precision(maps):
            return (self._blur(across, 2) @ across @ self._blur(across, 3).T).to(maps.dtype)

    def _blur(self, maps: Tensor, dim: int) -> Tensor:
        """Build the blur matrix for `dim`. Each row sums to 1, so the mean holds at borders too."""
        positions = torch.arange(maps.shape[dim], dtype=maps.dtype, device=maps.device)
        weights = gaussian(positions[:, None] - positions, self.window)
        return weights / weights.sum(1, keepdim=True)

    def extra_repr(self) -> str:
        return f"window={self.window}, divisive={self.divisive}"


class YuvContrast(nn.Module):
    """RGB to YUV, local contrast normalisation of Y, then global normalisation of each channel."""

    def __init__(self) -> None:
        super().__init__()
        self.local = LocalNormalisation(7, divisive=True)

    def forward(self, pixels: Tensor) -> Tensor:
        luma, colours = pixels, []
        if pixels.shape[1] == 3:
            red, green, blue = pixels.split(1, dim=1)
            luma = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
            colours = [0.492 * (blue - luma), 0.877 * (red - luma)]
        channels = torch.cat([self.local(luma), *colours], 1).contiguous()
        centred = channels - channels.mean((2, 3), keepdim=True)
        variance = centred.square().mean((2, 3), keepdim=True)
        return channels_last(centred * (variance + _VARIANCE_FLOOR).rsqrt())

"""Fixed filter banks (Gaussian, Sobel, LoG and Gabor), as a frozen first layer."""

from collections.abc import Callable
from math import pi
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from convnetlab.models.modules import first_convolution
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.files import as_path


def freeze_first_layer(net: nn.Module, filters: str | list[Any], *, shared: bool) -> None:
    """Set the first convolution's filters from a bank, an .npy file or an array, and freeze it.

    With `shared`, each filter serves every colour channel. Otherwise it reads one, in turn.
    """
    layer = first_convolution(net)
    if layer is None:
        raise InputError("The setting 'filters' needs a net with a convolution.")
    count, channels, height, width = layer.weight.shape
    if isinstance(filters, str) and filters in BANKS:
        weights = bank(filters, count if shared else -(-count // channels), height)
        weights = weights if shared else weights.repeat_interleave(channels, 0)[:count]
    else:
        weights = _load_filters(filters)
    if weights.shape == (count, height, width):
        channel_weights = torch.eye(channels)[torch.arange(count) % channels]
        if shared:
            channel_weights = torch.full_like(channel_weights, 1 / channels)
        weights = weights[:, None] * channel_weights[:, :, None, None]
    if weights.shape != layer.weight.shape:
        raise InputError(
            f"The first layer takes filters of shape {(count, height, width)} or "
            f"{tuple(layer.weight.shape)}, not {tuple(weights.shape)}. Change widths or kernels."
        )
    layer.requires_grad_(False).weight.copy_(weights)
    if layer.bias is not None:
        layer.bias.zero_()


def bank(name: str, count: int, kernel: int) -> Tensor:
    """Build the named bank: (count, kernel, kernel) filters of unit norm."""
    if kernel < 3:
        raise InputError(f"Designed filters need a first kernel of 3 or more, not {kernel}.")
    offsets = torch.arange(kernel) - (kernel - 1) / 2
    filters = BANKS[name](torch.arange(count).view(-1, 1, 1), offsets[:, None], offsets[None, :])
    if name != "gaussian":
        filters = filters - filters.mean((1, 2), keepdim=True)  # blind to plain brightness
    return filters / filters.norm(dim=(1, 2), keepdim=True)


def _gaussian(index: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Build Gaussians from half a pixel to half the kernel wide, each with its negative."""
    step, steps = index // 2, max(1, (len(index) - 1) // 2)
    sigma = 0.5 * len(y) ** (step / steps)
    return (-1) ** index * torch.exp(-(x**2 + y**2) / (2 * sigma**2))


def _laplacian_of_gaussian(index: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Build filters from half a pixel to a quarter of the kernel wide, each with its negative."""
    step, steps = index // 2, max(1, (len(index) - 1) // 2)
    spread = (x**2 + y**2) / (2 * (0.5 * (len(y) / 2) ** (step / steps)) ** 2)
    return (-1) ** index * (spread - 1) * torch.exp(-spread)


def _sobel(index: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Build edge filters in directions all round the circle. At 3×3 the axes give Sobel's own."""
    angle = 2 * pi * index / len(index)
    return (x * angle.cos() + y * angle.sin()) / (x**2 + y**2).clamp_min(0.25)


def _gabor(index: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Build waves as long as the kernel, in four phases and as many directions as count allows."""
    angle, phase = pi * (index // 4) / -(-len(index) // 4), pi / 2 * (index % 4)
    wave = torch.cos(2 * pi * (x * angle.cos() + y * angle.sin()) / len(y) + phase)
    return wave * torch.exp(-(x**2 + y**2) / (2 * (len(y) / 3) ** 2))


BANKS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "gaussian": _gaussian,
    "sobel": _sobel,
    "log": _laplacian_of_gaussian,
    "gabor": _gabor,
}


def _load_filters(filters: str | list[Any]) -> Tensor:
    if isinstance(filters, str) and not filters.endswith(".npy"):
        raise unknown("filter bank", filters, [*BANKS, "FILE.npy"])
    try:
        values = np.load(as_path(filters)) if isinstance(filters, str) else filters
        return torch.from_numpy(np.asarray_chkfinite(values, np.float32))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"The filters are not an array of numbers: {error}") from error

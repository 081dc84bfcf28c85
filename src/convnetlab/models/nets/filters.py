"""Designed filters, as a frozen first layer."""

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
    """Put a named bank, an .npy file or an array in the place of the first convolution's filters.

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
        weights = _users_filters(filters)
    if weights.shape == (count, height, width):
        reads = torch.eye(channels)[torch.arange(count) % channels]
        reads = torch.full_like(reads, 1 / channels) if shared else reads
        weights = weights[:, None] * reads[:, :, None, None]
    if weights.shape != layer.weight.shape:
        raise InputError(
            f"The first layer takes filters of shape {(count, height, width)} or "
            f"{tuple(layer.weight.shape)}, not {tuple(weights.shape)}. Change widths or kernels."
        )
    layer.requires_grad_(False).weight.copy_(weights)
    if layer.bias is not None:
        layer.bias.zero_()


def bank(name: str, count: int, kernel: int) -> Tensor:
    """(count, kernel, kernel) filters of unit length."""
    if kernel < 3:
        raise InputError(f"Designed filters need a first kernel of 3 or more, not {kernel}.")
    places = torch.arange(kernel) - (kernel - 1) / 2
    filters = BANKS[name](torch.arange(count).view(-1, 1, 1), places[:, None], places[None, :])
    if name != "gaussian":
        filters = filters - filters.mean((1, 2), keepdim=True)  # blind to plain brightness
    return filters / filters.norm(dim=(1, 2), keepdim=True)


def _gaussian(number: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Widths from half a pixel to half the kernel, each with its negative."""
    step, steps = number // 2, max(1, (len(number) - 1) // 2)
    sigma = 0.5 * len(y) ** (step / steps)
    return (-1) ** number * torch.exp(-(x**2 + y**2) / (2 * sigma**2))


def _laplacian_of_gaussian(number: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Widths from half a pixel to a quarter of the kernel, each with its negative."""
    step, steps = number // 2, max(1, (len(number) - 1) // 2)
    spread = (x**2 + y**2) / (2 * (0.5 * (len(y) / 2) ** (step / steps)) ** 2)
    return (-1) ** number * (spread - 1) * torch.exp(-spread)


def _sobel(number: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Edges in directions all round the circle. At 3×3 the axes give Sobel's own filters."""
    angle = 2 * pi * number / len(number)
    return (x * angle.cos() + y * angle.sin()) / (x**2 + y**2).clamp_min(0.25)


def _gabor(number: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Waves as long as the kernel, in four phases and as many directions as the count allows."""
    angle, phase = pi * (number // 4) / -(-len(number) // 4), pi / 2 * (number % 4)
    wave = torch.cos(2 * pi * (x * angle.cos() + y * angle.sin()) / len(y) + phase)
    return wave * torch.exp(-(x**2 + y**2) / (2 * (len(y) / 3) ** 2))


BANKS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "gaussian": _gaussian,
    "sobel": _sobel,
    "log": _laplacian_of_gaussian,
    "gabor": _gabor,
}


def _users_filters(filters: str | list[Any]) -> Tensor:
    if isinstance(filters, str) and not filters.endswith(".npy"):
        raise unknown("filter bank", filters, [*BANKS, "FILE.npy"])
    try:
        values = np.load(as_path(filters)) if isinstance(filters, str) else filters
        return torch.from_numpy(np.asarray_chkfinite(values, np.float32))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"The filters are not an array of numbers: {error}") from error

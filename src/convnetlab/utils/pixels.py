"""Conversions of batches of images, (N, C, H, W), between types, sizes and colours."""

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]
"""Height and width."""

LUMA = (0.299, 0.587, 0.114)


def size_of(images: Tensor) -> Size:
    return images.shape[-2], images.shape[-1]


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def as_float(images: Tensor) -> Tensor:
    """Convert bytes to floats in [0, 1]. Floats pass through."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def as_bytes(images: Tensor) -> Tensor:
    """Round floats in [0, 1] to bytes, as an 8-bit file would. Bytes pass through."""
    return images if images.dtype == torch.uint8 else (images * 255).round_().clamp_(0, 255).byte()


def resize(images: Tensor, size: Size, *, sharp: bool = False) -> Tensor:
    """Stretch to `size`, keeping the type. `sharp` does not blur, down to half the size."""
    if size_of(images) == size:
        return images
    if images.dtype == torch.uint8 and not images.is_cpu:  # only the CPU resizes bytes
        return as_bytes(resize(as_float(images), size, sharp=sharp))
    shrinks = any(new * (1 + sharp) < old for new, old in zip(size, size_of(images), strict=True))
    # ONNX's own antialiasing gives other values, and CUDA's plain kernel takes the images in turn.
    if (shrinks and torch.compiler.is_exporting()) or (sharp and images.is_cuda):
        down, across = (
            resize_matrix(old, new, images.device, blurs=shrinks)
            for old, new in zip(size_of(images), size, strict=True)
        )
        return down @ images @ across.T
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def resize_matrix(old: int, new: int, device: torch.device, *, blurs: bool) -> Tensor:
    """Build the matrix (new, old) that resizes along one axis."""
    sources, targets = (torch.arange(count, device=device) + 0.5 for count in (old, new))
    offsets = sources - targets[:, None] * (old / new)
    weights = (1 - offsets.abs() / (max(1, old / new) if blurs else 1)).clamp_min(0)
    return weights / weights.sum(1, keepdim=True)


def with_channels(pixels: Tensor, channels: int) -> Tensor:
    """Convert float pixels to grey (1 channel) or to colour (3)."""
    if pixels.shape[1] == channels:
        return pixels
    if channels == 3:
        return pixels.expand(-1, 3, -1, -1)
    return (pixels * pixels.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)

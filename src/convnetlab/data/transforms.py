"""Transformations of whole batches, (N, C, H, W), with parameters of its own for each image.

Nothing here is random: the regularisers draw the parameters. Geometry works on bytes as well as
on floats, and bytes are a quarter of the memory to move.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.utils.pixels import Size, as_float, channels_last, size_of

Fill = Literal["reflect", "zeros"]


def pad(images: Tensor, margin: int, fill: Fill) -> Tensor:
    """Add `margin` pixels on every side."""
    if margin == 0:
        return images
    return F.pad(images, (margin,) * 4, mode="reflect" if fill == "reflect" else "constant")


def crop(images: Tensor, top: Tensor, left: Tensor, window: Size) -> Tensor:
    """Crop a window from each image, at its own `top` and `left`.

    Each row of a window is one run of memory, so one gather copies them all.
    """
    count, channels, height, width = images.shape
    memory = channels_last(images).permute(0, 2, 3, 1).reshape(-1)
    runs = memory.unfold(0, window[1] * channels, channels)  # one starts at every pixel
    corners = (torch.arange(count, device=top.device) * height + top) * width + left
    starts = corners[:, None] + torch.arange(window[0], device=top.device) * width
    return runs.index_select(0, starts.flatten()).view(count, *window, channels).permute(0, 3, 1, 2)


def fixed_crops(images: Tensor, window: Size) -> list[Tensor]:
    """Crop the central window, then those in the four corners."""
    low, right = images.shape[2] - window[0], images.shape[3] - window[1]
    places = [(low // 2, right // 2), (0, 0), (0, right), (low, 0), (low, right)]
    return [images[:, :, top : top + window[0], left : left + window[1]] for top, left in places]


def fivefold(images: Tensor) -> Tensor:
    """Return the images, then their zero-filled shifts by one pixel down, up, right and left."""
    height, width = size_of(images)
    padded = pad(images, 1, "zeros")
    places = [(1, 1), (0, 1), (2, 1), (1, 0), (1, 2)]
    return torch.cat([padded[:, :, y : y + height, x : x + width] for y, x in places])


def flip(images: Tensor, chosen: Tensor, dim: int) -> Tensor:
    """Reverse the chosen images along `dim`: 3 mirrors them, 2 turns them upside down."""
    # Picking whole images from both versions is several times faster than `where` on bytes.
    both = torch.cat([version.permute(0, 2, 3, 1) for version in (images, images.flip(dim))])
    rows = torch.arange(len(images), device=chosen.device) + chosen * len(images)
    return both.index_select(0, rows).permute(0, 3, 1, 2)


def scale(images: Tensor, factors: Tensor) -> Tensor:
    """Multiply each image by its factor, and return float pixels."""
    if images.dtype == torch.uint8:
        return images.float().mul_(each(factors / 255))
    return images * each(factors)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Resample by (N, 2, 3) affine maps from output to input, on axes that run from −1 to 1."""
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(as_float(images), grid, padding_mode="reflection", align_corners=False)


def rotate(images: Tensor, angles: Tensor) -> Tensor:
    """Turn anticlockwise about the centre, by radians."""
    height, width = size_of(images)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    entries = [cos, -sin * height / width, zero, sin * width / height, cos, zero]
    return warp(images, torch.stack(entries, 1).view(-1, 2, 3))


def zoom(images: Tensor, corners: Tensor, sides: Tensor) -> Tensor:
    """Enlarge a box to the whole image. Both are (N, 2): x and y, as shares of the image."""
    centres = 2 * corners + sides - 1
    return warp(images, torch.cat([torch.diag_embed(sides), centres[:, :, None]], 2))


def boxes(size: Size, centres: Tensor, sides: Tensor) -> Tensor:
    """Make box masks (N, 1, H, W) from centres (N, 2) and sides (N,), as shares of the image."""
    rows, columns = (
        ((torch.arange(length, device=sides.device) + 0.5) / length - centre[:, None]).abs()
        < sides[:, None] / 2
        for length, centre in zip(size, centres.T, strict=True)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def each(values: Tensor) -> Tensor:
    """Reshape one value per image to broadcast over a batch."""
    return values.view(-1, 1, 1, 1)

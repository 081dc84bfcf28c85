"""Aligning pairs of miniatures, and comparing their edges and their noise."""

from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks, collect, gather
from convnetlab.data.grouping.sketches import IDENTITY, grey
from convnetlab.utils.pixels import resize

_LEAST_OVERLAP = 0.45
_MOST_STRETCH = 1.8
_BLACK = 3
_FAINTEST_NOISE, _LEAST_SHARED_NOISE = 3.5, 0.25


def align(moving: Tensor, fixed: Tensor, views: Tensor, side: int, steps: int) -> Tensor:
    """Adjust each view of `moving` to match `fixed`, by Lucas and Kanade's method."""
    own, other = _content_masks(moving, fixed, side)
    moving, fixed = (_grey_square(images, side) for images in (moving, fixed))
    x, y = F.affine_grid(IDENTITY[None], [1, 1, side, side], align_corners=False)[0].flatten(0, 1).T
    down, across = (slope.flatten(1) * side / 2 for slope in torch.gradient(fixed, dim=(2, 3)))
    motions = [slope * place for slope in (across, down) for place in (x, y, 1)]
    # The last two columns take up any change of contrast and brightness.
    columns = torch.stack([*motions, fixed.flatten(1), torch.ones_like(down)], 1)
    for _ in range(steps):
        warped, overlap = _sample_views(moving, views, own)
        shared = columns * (overlap * other).flatten(2)
        normal = shared @ columns.mT + 1e-2 * torch.eye(8)
        fit = torch.linalg.solve_ex(normal, shared @ warped.flatten(2).mT)[0].nan_to_num()
        step = (fit[:, :6] / fit[:, 6:7].clamp_min(0.1)).view(-1, 2, 3).clamp(-0.2, 0.2)
        views = views - views[:, :, :2] @ step
    return views


def edge_similarity(moving: Tensor, fixed: Tensor, views: Tensor, side: int) -> Tensor:
    """Correlate the edges of a view of `moving` with those of `fixed`.

    The view's channels may be mixed in any way. A far-fetched view scores 0.
    """
    own, other = _content_masks(moving, fixed, side)
    warped, overlap = _sample_views(resize(moving.float(), (side, side)).contiguous(), views, own)
    overlap *= other
    whole = F.avg_pool2d(overlap, 3, 1) > 0.99
    channels, wanted = (_edges(images, whole) for images in (warped, _grey_square(fixed, side)))
    normal = channels @ channels.mT + side**2 * torch.eye(moving.shape[1])
    mixed = torch.linalg.solve_ex(normal, channels @ wanted.mT)[0].mT @ channels
    similarity = F.cosine_similarity(mixed[:, 0], wanted[:, 0], eps=0.1 * side)
    stretches = torch.linalg.svdvals(views[:, :, :2]).log().abs().amax(1).exp()
    return similarity * (overlap.mean((1, 2, 3)) > _LEAST_OVERLAP) * (stretches < _MOST_STRETCH)


def noise_differs(moving: Tensor, fixed: Tensor, views: Tensor) -> Tensor:
    """Mark the pairs with independent noise of equal strength, as two shots or renderings have.

    A copy shares its original's noise, or has lost some of it.
    """
    moving, fixed = grey(moving).contiguous(), grey(fixed).contiguous()
    warped, overlap = _sample_views(moving, views, torch.ones_like(moving))
    strengths = torch.stack(
        [_noise(images).abs().flatten(1).median(1)[0] for images in (moving, fixed)]
    )
    votes = ((_noise(warped) * _noise(fixed)).sign() * overlap[:, :, 1:-1, 1:-1]).flatten(1)
    weaker, stronger = strengths.aminmax(dim=0)
    is_shared = votes.sum(1) > _LEAST_SHARED_NOISE * votes.abs().sum(1)
    return (weaker > _FAINTEST_NOISE) & (weaker > 0.75 * stronger) & ~is_shared


def without_fill(images: Tensor) -> Tensor:
    """Paint over the black that a turn, a shift or a cutout leaves, in the image's mean colour.

    Where nearly all images have black, it is their background, and stays.
    """
    shares = torch.cat([_black(part).mean((1, 2, 3)) for part in chunks(images)])
    rows = ((shares > 0.02) & (shares < 0.4)).nonzero()[:, 0]
    if not len(rows) or np.quantile(shares, 0.2) > 0.02:
        return images
    painted = collect(chunks(images), len(images))
    for chunk in rows.split(1024):
        own = gather(images, chunk)
        is_content = F.max_pool2d(_black(own), 3, 1, 1) == 0
        total, count = (
            values.sum((2, 3), keepdim=True) for values in (own * is_content, is_content)
        )
        painted[chunk] = own.where(is_content, (total / count.clamp_min(1)).byte())
    return painted


def _black(images: Tensor) -> Tensor:
    return (reduce(torch.maximum, images.split(1, 1)) <= _BLACK).float()


def _noise(images: Tensor) -> Tensor:
    """Apply Immerkær's filter, which passes noise and little of an image's content."""
    return images.diff(2, dim=2).diff(2, dim=3)


def _grey_square(images: Tensor, side: int) -> Tensor:
    values = resize(grey(images).contiguous(), (side, side))
    return values - values.mean((2, 3), keepdim=True)


def _sample_views(images: Tensor, views: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Sample each view, and mark which of its pixels lie on the image and within its mask."""
    grid = F.affine_grid(views, list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped, F.grid_sample(mask, grid, "nearest", align_corners=False)


def _content_masks(moving: Tensor, fixed: Tensor, side: int) -> list[Tensor]:
    """Mask out the black that a turn, a shift or a cutout leaves, if the other image has little."""
    blacks = [_black(images) for images in (moving, fixed)]
    shares = [black.mean((1, 2, 3)) for black in blacks]
    masks = []
    for black, own, other in zip(blacks, shares, shares[::-1], strict=True):
        mask, rows = torch.ones(len(black), 1, side, side), own > 4 * other
        if rows.any():  # shrinking has blurred the black into the pixels beside it
            near = F.avg_pool2d(resize(black[rows].contiguous(), (side, side)), 3, 1, 1)
            mask[rows] = (near < 0.03).float()
        masks.append(mask)
    return masks


def _edges(images: Tensor, mask: Tensor) -> Tensor:
    """Compute Sobel gradients in the mask, (N, C, values). Interpolation changes them little."""
    down, across = images[:, :, 2:] - images[:, :, :-2], images[..., 2:] - images[..., :-2]
    down = down[..., 2:] + 2 * down[..., 1:-1] + down[..., :-2]
    across = across[:, :, 2:] + 2 * across[:, :, 1:-1] + across[:, :, :-2]
    return torch.cat([down * mask, across * mask], 2).flatten(2)

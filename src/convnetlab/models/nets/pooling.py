"""Pooling layers. A window larger than the map shrinks to it, so nets take images of any size."""

from itertools import product
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.utils.pixels import Size, size_of


def gaussian(offsets: Tensor, window: int) -> Tensor:
    """Compute unnormalised weights by distance from a window's centre, with σ a quarter of it."""
    return torch.exp(-0.5 * (4 * offsets / window) ** 2) * (offsets.abs() <= window / 2)


class MaxPool(nn.Module):
    """2×2 max pooling. With `round_up`, an odd last row or column is kept."""

    def __init__(self, *, round_up: bool = False) -> None:
        super().__init__()
        self.round_up = round_up

    def forward(self, maps: Tensor) -> Tensor:
        may_unpool = not (maps.is_mps or torch.are_deterministic_algorithms_enabled())
        if self.training and maps.requires_grad and may_unpool:
            return _Halved.apply(maps, self.round_up)
        has_edge = self.round_up and any(side % 2 for side in size_of(maps))
        if maps.requires_grad or has_edge or min(size_of(maps)) < 2:
            return F.max_pool2d(maps, _fitted(2, maps), ceil_mode=self.round_up)
        # Without a gradient to route, noting where each maximum lies is wasted work.
        rows = torch.maximum(maps[:, :, :-1:2], maps[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class _Halved(torch.autograd.Function):
    """2×2 max pooling whose backward pass scatters without adding, as windows do not overlap."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, round_up: bool) -> Tensor:
        pooled, indices = F.max_pool2d_with_indices(maps, _fitted(2, maps), ceil_mode=round_up)
        ctx.save_for_backward(indices)
        ctx.size = size_of(maps)
        return pooled

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        [indices] = ctx.saved_tensors
        if upstream.is_cpu:  # `max_unpool2d` without its check, which refuses maps of one row
            return torch.ops.aten.max_unpool2d(upstream, indices, ctx.size), None
        indices, values = (maps.movedim(1, 3).flatten(1, 2) for maps in (indices, upstream))
        spread = values.new_zeros(len(values), prod(ctx.size), values.shape[2])
        return spread.scatter_(1, indices, values).unflatten(1, ctx.size).movedim(3, 1), None


class GlobalMaxPool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return F.max_pool2d(maps, size_of(maps)).flatten(1)


class LpPool(nn.Module):
    """Lp pooling: (Σ G·|x|ᵖ)^(1/p) over each window, where the Gaussian G sums to 1."""

    def __init__(self, power: float, window: int, stride: int) -> None:
        super().__init__()
        self.power, self.window, self.stride = power, window, stride

    def forward(self, maps: Tensor) -> Tensor:
        window = _fitted(self.window, maps)
        if self.power == inf:
            return F.max_pool2d(maps.abs(), window, self.stride)
        rows, columns = (
            gaussian(torch.arange(side, dtype=torch.float64) - (side - 1) / 2, side)
            for side in window
        )
        weights = rows.outer(columns) / (rows.sum() * columns.sum())
        return _LpNorm.apply(maps, weights.tolist(), self.power, self.stride)

    def extra_repr(self) -> str:
        return f"power={self.power}, window={self.window}, stride={self.stride}"


class _LpNorm(torch.autograd.Function):
    """Lp pooling that takes powers only of ratios near or below 1, so none overflows in bf16."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weights: list[list[float]], power: float, stride: int
    ) -> Tensor:
        taps = _taps(maps.abs(), weights, stride)
        largest = taps[0][0].clamp_min(torch.finfo(maps.dtype).tiny)
        for values, _ in taps[1:]:
            torch.maximum(largest, values, out=largest)
        total = torch.zeros_like(largest)
        for values, weight in taps:
            total.add_(_pow_(values / largest, power), alpha=weight)
        pooled = _pow_(total, 1 / power).mul_(largest)
        ctx.save_for_backward(maps, pooled)
        ctx.settings = weights, power, stride
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        """Apply ∂y/∂x = G · sign(x) · (|x| / y)^(p − 1)."""
        (maps, pooled), (weights, power, stride) = ctx.saved_tensors, ctx.settings
        pooled = pooled.clamp_min(torch.finfo(maps.dtype).tiny)
        gradient, upstream = torch.zeros_like(maps), torch.empty_like(pooled).copy_(upstream)
        taps = zip(_taps(maps, weights, stride), _taps(gradient, weights, stride), strict=True)
        keeps_sign = power % 2 == 0  # for then p − 1 is odd
        for (values, weight), (share, _) in taps:
            ratios = values / pooled if keeps_sign else (values / pooled).abs_()
            share.addcmul_(_pow_(ratios, power - 1), upstream, value=weight)
        return gradient if keeps_sign else gradient.mul_(maps.sign()), None, None, None


def _taps(maps: Tensor, weights: list[list[float]], stride: int) -> list[tuple[Tensor, float]]:
    """List, for each position in the window, a view of its value in all windows and its weight."""
    height, width = len(weights), len(weights[0])
    windows = maps.unfold(2, height, stride).unfold(3, width, stride)
    return [(windows[..., y, x], weights[y][x]) for y, x in product(range(height), range(width))]


def _pow_(values: Tensor, power: float) -> Tensor:
    """Raise to a power in place, by squares and square roots if possible: they are much faster."""
    if power > 2 and power % 2 == 0:
        return _pow_(values.square_(), power / 2)
    if 0 < power < 0.5 and (1 / power) % 2 == 0:
        return _pow_(values.sqrt_(), power * 2)
    return values.pow_(power)


def _fitted(window: int, maps: Tensor) -> Size:
    """Shrink a square window to the size of the maps, where they are smaller."""
    return min(window, maps.shape[2]), min(window, maps.shape[3])

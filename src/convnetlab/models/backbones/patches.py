"""The layer that sums up a backbone's patches in several ways, for the `patches` head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.models.nets.base import Shape
from convnetlab.utils.device import full_precision
from convnetlab.utils.pixels import resize_matrix

QUERIES = 8
_CHANNELS, _COVARIANCE_CHANNELS, _CELLS = 96, 64, 16
_NEWTON_STEPS = 5


class Projection(nn.Module):
    """A map from one depth's patches to their principal components. Both are (N, C, H, W)."""

    mean: Tensor
    weight: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("weight", torch.eye(channels, min(channels, _CHANNELS)))

    def forward(self, maps: Tensor) -> Tensor:
        return ((maps.movedim(1, 3) - self.mean) @ self.weight).movedim(3, 1)


class PatchPooling(nn.Module):
    """A map from a backbone's maps and pooled features, in one row, to summaries of the image.

    Attention finds a small subject wherever it is, a grid keeps the layout, and the covariance
    describes the texture. The pooled features pass through, and stay last.
    """

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.shapes = list(shapes)
        self.projections = nn.ModuleList(Projection(shape.channels) for shape in shapes)
        widths = [min(shape.channels, _CHANNELS) for shape in shapes]
        self.queries = nn.ParameterList(torch.zeros(QUERIES, w) for w in (*widths, sum(widths)))
        """For each depth, and then for all of them side by side."""

    def split(self, features: Tensor) -> tuple[list[Tensor], Tensor]:
        """Separate the maps from the pooled features."""
        sizes = [channels * height * width for channels, height, width in self.shapes]
        *flat, pooled = features.split([*sizes, features.shape[1] - sum(sizes)], 1)
        maps = [
            values.unflatten(1, (height, width, channels)).movedim(3, 1)
            for values, (channels, height, width) in zip(flat, self.shapes, strict=True)
        ]
        return maps, pooled

    def project(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [layer(values) for layer, values in zip(self.projections, maps, strict=True)]

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            maps, pooled = self.split(features.to(self.queries[0].dtype))
            maps = self.project(maps)
            sources = zip([*maps, torch.cat(maps, 1)], self.queries, strict=True)
            attended = [attend(values, queries).flatten(1) for values, queries in sources]
            return torch.cat([*attended, *map(grid, maps), *map(covariance, maps), pooled], 1)


def attend(maps: Tensor, queries: Tensor) -> Tensor:
    """Average the patches for each query, weighted by how well they match it: (N, queries, C)."""
    patches = maps.flatten(2).mT
    return (patches @ queries.T).mT.softmax(2) @ patches


def grid(maps: Tensor) -> Tensor:
    """Average the patches in about 16 cells, which are as square as the image allows."""
    height, width = maps.shape[2:]
    rows = min(height, max(1, round((_CELLS * height / width) ** 0.5)))
    columns = min(width, max(1, round(_CELLS / rows)))
    down = resize_matrix(height, rows, maps.device, blurs=True).to(maps.dtype)
    across = resize_matrix(width, columns, maps.device, blurs=True).to(maps.dtype)
    return (down @ maps @ across.T).flatten(1)


def covariance(maps: Tensor) -> Tensor:
    """Compute the matrix square root of the patches' second moments, scaled to unit length.

    The root keeps a few loud directions from drowning the rest (Li et al. 2018).
    """
    patches = maps[:, :_COVARIANCE_CHANNELS].flatten(2)
    moments = patches @ patches.mT
    root = F.normalize(moments.flatten(1)).view_as(moments)
    identity = torch.eye(root.shape[1], dtype=root.dtype, device=root.device)
    inverse = identity
    for _ in range(_NEWTON_STEPS):  # Newton and Schulz's iteration needs only products
        step = 1.5 * identity - 0.5 * inverse @ root
        root, inverse = root @ step, step @ inverse
    return F.normalize(root.flatten(1))

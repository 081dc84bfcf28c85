"""Finding copies of one picture, exact or resized or recompressed, in about linear time.

Resizing and compression spare an image's coarse cosine coefficients. Two images are copies if
those differ little, both for the image's contrast and beside its nearest other pictures, and if
their detail and grain agree too. The neighbours keep digits apart, and the detail textures.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.mapped import chosen_portions, gather
from convnetlab.pixels import resize, size_of, with_channels
from convnetlab.seeding import stream

_BAND = 8  # coefficients a side: the coarse ones, and as many again for detail
_SMALL_SIDE = 48
_SHARE_OF_CONTRAST = 0.1, 0.15  # for small images, and for the others
_SHARE_OF_CROWD = 1 / 3
_CROWD = 5  # the rank of the neighbour that shows how close different pictures come
_SURELY_NO_CROWD = 0.05  # nearer than this share of the contrast, a neighbour may be a copy itself
_LEAST_CORRELATION, _LEAST_SHARED_GRAIN = 0.7, 0.3
_TREES, _LEAF, _ONE_LEAF = 6, 256, 2048
_LARGEST_MIXED_FAMILY = 10


def find_copies(images: Tensor, fingerprints: Tensor, labels: Tensor) -> Tensor:
    """For each image, the least fingerprint among its copies."""
    distinct, first, kinds = np.unique(fingerprints.numpy(), return_index=True, return_inverse=True)
    if min(size_of(images)) < 2 * _BAND or len(distinct) < 2:
        return fingerprints
    rows = torch.from_numpy(first)
    pairs = _close_pairs(
        torch.cat([_coarse(part) for part in chosen_portions(images, rows)]),
        _SHARE_OF_CONTRAST[min(size_of(images)) >= _SMALL_SIDE],
    )
    twins = (gather(images, rows[some].flatten()) for some in pairs.split(64))
    agree = [_details_agree(both) & ~_grains_differ(both) for both in twins]
    families = components(len(rows), pairs[torch.cat(agree)])
    families = torch.arange(len(rows)).where(_are_scenes(families, labels[rows]), families)
    return torch.from_numpy(distinct)[families][kinds]


def components(count: int, pairs: Tensor) -> Tensor:
    """For each of `count` nodes, the least node that the pairs (P, 2) connect it to."""
    if not len(pairs):
        return torch.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T.numpy())), shape=(count, count))
    numbers: Any = connected_components(graph, directed=False)[1]
    return torch.from_numpy(np.unique(numbers, return_index=True)[1][numbers])


def _spectrum(images: Tensor, side: int) -> Tensor:
    """The lowest cosine coefficients of each channel, scaled so that norms are in grey levels."""
    images = resize(images, (min(32, images.shape[2]), min(32, images.shape[3]))).float()
    down, across = (_cosines(side, length) for length in size_of(images))
    return down @ images.contiguous() @ across.T


def _cosines(count: int, length: int) -> Tensor:
    waves = (torch.pi * torch.arange(count)[:, None] * (torch.arange(length) + 0.5) / length).cos()
    return F.normalize(waves) / length**0.5


def _coarse(images: Tensor) -> Tensor:
    """Mean brightness first, then the rest of the luminance, then a little of the colour."""
    spectrum = _spectrum(images, _BAND)
    luma = with_channels(spectrum, 1)
    return torch.cat([luma.flatten(1), (spectrum - luma)[:, :, :2, :2].flatten(1) / 2], 1)


def _details_agree(twins: Tensor) -> Tensor:
    """For each two images in turn. Where both are smooth, there is no detail to disagree."""
    detail = with_channels(_spectrum(twins, 2 * _BAND), 1)
    detail[:, :, :_BAND, :_BAND] = 0
    one, other = detail.flatten(1).unflatten(0, (-1, 2)).unbind(1)
    noise = 0.1
    correlation = ((one * other).sum(1) + noise) / (one.norm(dim=1) * other.norm(dim=1) + noise)
    return correlation >= _LEAST_CORRELATION


def _grains_differ(twins: Tensor) -> Tensor:
    """Two shots of one pattern have noise of one strength, each its own. A copy has not."""
    top, left = (max(0, side - 64) // 2 for side in size_of(twins))
    luma = with_channels(twins[:, :, top : top + 64, left : left + 64].float(), 1)
    grain = (luma[:, :, 1:-1, 1:-1] - F.avg_pool2d(luma, 3, 1)).flatten(1).unflatten(0, (-1, 2))
    weaker, stronger = grain.abs().mean(2).aminmax(dim=1)
    votes = (grain.sign() * (grain.abs() > 1)).prod(1)
    shown, agreeing = votes.abs().mean(1), votes.mean(1)
    return (weaker > 0.8 * stronger) & (shown > 0.2) & (agreeing < _LEAST_SHARED_GRAIN * shown)


def _close_pairs(sketches: Tensor, share: float) -> Tensor:
    contrast = sketches[:, 1 : _BAND**2].norm(dim=1)
    crowd, found = torch.full_like(contrast, torch.inf), [torch.empty(0, 2, dtype=torch.int64)]
    for leaves in _leaves(sketches):
        points, own = sketches[leaves], contrast[leaves][..., None]
        points -= points.mean(1, keepdim=True)  # which keeps small distances exact
        distances = torch.cdist(points, points)
        distances.masked_fill_(leaves[:, :, None] == leaves[:, None], torch.inf)
        # Links to the nearest and to the first match hold a large family together with few pairs.
        matches = distances < share * own
        for places in (distances.argmin(2), matches.byte().argmax(2)):
            pairs = torch.stack([leaves, leaves.gather(1, places)], 2)
            found.append(pairs[matches.gather(2, places[..., None])[..., 0]])
        if leaves.shape[1] > _CROWD:
            distances.masked_fill_(distances < _SURELY_NO_CROWD * own, torch.inf)
            nearest = distances.topk(_CROWD, largest=False).values[..., -1]
            crowd.scatter_reduce_(0, leaves.flatten(), nearest.flatten(), "amin")
    low, high = torch.cat(found).aminmax(dim=1)
    codes = (low * len(sketches) + high).unique()
    pairs = torch.stack([codes // len(sketches), codes % len(sketches)], 1)
    gaps = torch.cat([sketches[some].diff(dim=1).norm(dim=2)[:, 0] for some in pairs.split(2**16)])
    return pairs[gaps < _SHARE_OF_CROWD * crowd[pairs].amin(1)]


def _leaves(sketches: Tensor) -> Iterator[Tensor]:
    """Batches of equal groups of rows. Near rows share a group in at least one random tree."""
    count, generator = len(sketches), stream(0, "copies")
    if count <= _ONE_LEAF:
        yield torch.arange(count)[None]
        return
    depth = ((count - 1) // _LEAF).bit_length()
    padded = -(-count // 2**depth) * 2**depth
    for _ in range(_TREES):
        groups = torch.arange(padded)[None] % count
        for heights in torch.randn(depth, sketches.shape[1], generator=generator) @ sketches.T:
            groups = groups.gather(1, heights[groups].argsort(stable=True))
            groups = groups.view(2 * len(groups), -1)
        yield from groups.sort().values.split(16)


def _are_scenes(families: Tensor, labels: Tensor) -> Tensor:
    """Near-alike images that fill a class, or span classes, only show one fixed scene."""
    classes = int(labels.max()) + 1
    codes, counts = (families * classes + labels).unique(return_counts=True)
    fills_class = counts > (0.9 * labels.bincount()[codes % classes]).clamp_min(2)
    sizes = families.bincount(minlength=len(families))
    commonest = torch.zeros_like(sizes).scatter_reduce(0, codes // classes, counts, "amax")
    spans_classes = (sizes - commonest > _LARGEST_MIXED_FAMILY)[families]
    return spans_classes | torch.isin(families, codes[fills_class] // classes)

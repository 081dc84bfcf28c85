"""Finding sets of images that are alike and unlike all others, such as the frames of one video."""

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import NO_LINKS, components, links_between_equal, nearest
from convnetlab.data.grouping.sketches import colour_sketch

_DISTANCES = 0.25, 0.32, 0.4, 0.5, 0.63
_GAP = 2  # steps without a new member
_FEWEST_WAVES = 5
_NEIGHBOURS = 16
_CLUSTERED_SHARE = 0.4


def cluster_links(images: Tensor, neighbours: Tensor) -> Tensor:
    """Links (L, 2) within clusters of miniatures, given their nearest others in grey, (N, K).

    A cluster holds together at some distance and gains no member at well over that. Look-alikes
    shade into each other, and leave no such gap. Only a set that largely consists of clusters
    counts as clustered, and then those that lack the gap by chance count too.
    """
    sketches = colour_sketch(images)
    # Stripes and other plain patterns consist of a few waves, and fall into clusters by chance.
    energies = sketches.view(len(images), images.shape[1], -1).square().sum(1)
    is_rich = energies.square().sum(1) < 1 / _FEWEST_WAVES
    if not len(_links(sketches, neighbours, is_rich)):
        return NO_LINKS  # which spares most sets the dearer search in colour
    return _links(sketches, nearest(sketches, sketches, _NEIGHBOURS)[1], is_rich)


def _links(sketches: Tensor, neighbours: Tensor, is_rich: Tensor) -> Tensor:
    count = len(sketches)
    pairs = torch.stack([torch.arange(count)[:, None].expand_as(neighbours), neighbours], 2)
    pairs = pairs[neighbours >= 0]
    distances = torch.cat(
        [1 - torch.einsum("pd,pd->p", *sketches[part.T]) for part in pairs.split(2**12)]
    )
    sets = [components(count, pairs[distances < limit]) for limit in _DISTANCES]
    sizes = [own.bincount()[own] for own in sets]
    best, links = _CLUSTERED_SHARE, NO_LINKS
    for step, size in enumerate(sizes[:-_GAP]):
        is_isolated = is_rich & (size > 1) & (size <= count / 2) & (size == sizes[step + _GAP])
        if (share := is_isolated.float().mean().item()) >= best:
            best, links = share, links_between_equal(sets[step + 1])
    return links

"""Finding sets of images that are alike and unlike all others, such as the frames of one video."""

from functools import cache

import torch
from torch import Tensor

from convnetlab.data.grouping.graph import NO_LINKS, components, links_between_equal, nearest
from convnetlab.data.grouping.sketches import colour_sketch

# A cluster that holds together at the first distance must gain no member up to the second.
_GAPS = (0.025, 0.1), (0.05, 0.16), (0.1, 0.25), (0.16, 0.32), (0.25, 0.4), (0.32, 0.5), (0.4, 0.63)
_FEWEST_WAVES = 5
_NEIGHBOURS = 16
_CLUSTERED_SHARE = 0.45


def cluster_links(images: Tensor, neighbours: Tensor, labels: Tensor) -> Tensor:
    """Link the miniatures of each cluster, (L, 2), given their nearest neighbours in grey, (N, K).

    A cluster holds together at some distance and gains no member at well over that. Look-alikes
    shade into each other, and leave no such gap. Only a set that largely consists of clusters
    counts as clustered, and then those that lack the gap by chance count too.
    """
    sketches = colour_sketch(images)
    # Stripes and other plain patterns consist of a few waves, and fall into clusters by chance.
    energies = sketches.view(len(images), images.shape[1], -1).square().sum(1)
    is_rich = energies.square().sum(1) < 1 / _FEWEST_WAVES
    largest = labels.bincount()[labels] * is_rich
    if not len(_links(sketches, neighbours, largest)):
        return NO_LINKS  # which spares most sets the dearer search in colour
    return _links(sketches, nearest(sketches, sketches, _NEIGHBOURS)[1], largest)


def _links(sketches: Tensor, neighbours: Tensor, largest: Tensor) -> Tensor:
    """Link isolated clusters. `largest` is each image's class size, or 0 if it is too plain."""
    count = len(sketches)
    pairs = torch.stack([torch.arange(count)[:, None].expand_as(neighbours), neighbours], 2)
    pairs = pairs[neighbours >= 0]
    distances = torch.cat(
        [1 - torch.einsum("pd,pd->p", *sketches[part.T]) for part in pairs.split(2**12)]
    )
    components_at = cache(lambda limit: components(count, pairs[distances < limit]))
    best, links = _CLUSTERED_SHARE, NO_LINKS
    for near, far in _GAPS:
        tight, loose = (own.bincount()[own] for own in map(components_at, (near, far)))
        is_isolated = (tight > 1) & (tight <= largest) & (tight == loose)
        # Clusters that are whole classes must not hide any that lie within those.
        share = (is_isolated * (1 - 0.4 * tight / largest.clamp_min(1))).mean().item()
        if share >= best:
            best, links = share, links_between_equal(components_at((near * far) ** 0.5))
    return links

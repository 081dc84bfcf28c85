"""Pictures that stand out from their set: dark ones, blurred ones and foreign ones."""

from math import log

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks
from convnetlab.data.image_set import ImageSet
from convnetlab.utils.pixels import as_float, with_channels

_LEAST_IMAGES, _LEAST_SIDE = 20, 16
_SPREADS = 3.5  # beyond the median, in robust standard deviations
_DARK_RATIO, _BLUR_RATIO, _FOREIGN_RATIO = 0.4, 0.35, 1.25  # of the median, to matter at all
_BRIGHTEST_SHARE = 0.02
_NEIGHBOURS, _MOST_REFERENCES = 3, 3000


def find_dark_and_blurred(images: ImageSet) -> tuple[Tensor, Tensor]:
    """List the rows of dark pictures and of blurred ones, the worst first."""
    if len(images) < _LEAST_IMAGES or min(images.images.shape[2:]) < _LEAST_SIDE:
        return torch.empty(0).long(), torch.empty(0).long()
    measures = torch.cat([_measure(part) for part in chunks(images.images)])
    brightness, sharpness = (measures + 1e-4).log().T
    return (
        _outliers(-brightness, images.strata, -log(_DARK_RATIO)),
        _outliers(-sharpness, images.strata, -log(_BLUR_RATIO)),
    )


def find_foreign(features: Tensor, images: ImageSet) -> Tensor:
    """List the rows whose features are far from those of all other groups, the farthest first."""
    step = 1 + len(images) // _MOST_REFERENCES
    if len(images.group_ids[::step].unique()) < _LEAST_IMAGES:
        return torch.empty(0).long()
    references, distances = F.normalize(features[::step].float()), []
    for rows in torch.arange(len(images)).split(1024):
        cosines = F.normalize(features[rows].float()) @ references.T
        cosines[images.group_ids[rows, None] == images.group_ids[::step]] = -1
        distances.append(1 - cosines.topk(_NEIGHBOURS).values[:, -1])
    lengths = torch.cat(distances).clamp_min(0).sqrt()
    return _outliers(lengths, images.strata, (_FOREIGN_RATIO - 1) * float(lengths.median()))


def _measure(images: Tensor) -> Tensor:
    """Measure the brightest part, and the finest detail as a share of all edges: (N, 2)."""
    grey = with_channels(as_float(images), 1)[:, 0]
    pixels = grey[:, ::2, ::2].flatten(1)
    brightness = pixels.topk(max(1, int(_BRIGHTEST_SHARE * pixels.shape[1]))).values[:, -1]
    edges, detail = (
        sum((grey.diff(order, axis).square().mean((1, 2)) for axis in (1, 2)), torch.zeros(()))
        for order in (1, 2)
    )
    return torch.stack([brightness, detail / edges.clamp_min(1e-12)], 1)


def _outliers(values: Tensor, classes: Tensor, least: float) -> Tensor:
    """List the rows far above the median, both of the set and of their class, the highest first.

    A class may be dark or smooth by nature. Anything within `least` of the median is usual.
    """
    usual = torch.empty_like(values)
    for own in classes.unique():
        usual[classes == own] = values[classes == own].median()
    spread = 1.4826 * float((values - usual).abs().median())
    excess = values - usual.clamp_min(values.median())
    rows = (excess > max(_SPREADS * spread, least)).nonzero()[:, 0]
    return rows[excess[rows].argsort(descending=True, stable=True)]

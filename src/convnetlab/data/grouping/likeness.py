"""Testing whether pairs of images are more alike than others of their class."""

import numpy as np
import torch
from torch import Tensor

from convnetlab.data.chunked import gather

_CONTROLS = 63
_QUANTILES = 0.1, 0.5, 0.9


class Likeness:
    """A rank test of how alike two images are, against other images of the class."""

    def __init__(self, images: Tensor, sketches: Tensor, labels: Tensor) -> None:
        self.images, self.sketches, self.labels = images, sketches, labels
        self._by_class, self._sizes = labels.argsort(stable=True), labels.bincount()
        self._places = self._by_class.argsort()
        self._tones = torch.full((len(images), 1 + images.shape[1], len(_QUANTILES)), torch.nan)

    def p_values(self, pairs: Tensor, apart: Tensor) -> Tensor:
        """Estimate for each pair (P, 2) the chance that an unrelated image is as like the first.

        The controls are the next images of the second's class with another value in `apart`. In
        the order of their hashes they are random, and yet stay the same as the data changes.
        """
        found, starts = [torch.empty(0)], self._sizes.cumsum(0) - self._sizes
        steps = torch.arange(1, 1 + _CONTROLS)
        for part in pairs.split(2048) if len(pairs) else ():
            label = self.labels[part[:, 1:]]
            first, size = starts[label], self._sizes[label]
            controls = self._by_class[first + (self._places[part[:, 1:]] - first + steps) % size]
            counts = (apart[controls] != apart[part[:, :1]]) & (steps < size)
            distances = self._distances(torch.cat([part, controls], 1))
            nearer = ((distances[:, 1:] <= distances[:, :1]) & counts).sum(1)
            found.append((1 + nearer) / (1 + counts.sum(1)))
        return torch.cat(found)

    def shape_similarities(self, pairs: Tensor) -> Tensor:
        """Compute the cosine similarity of each pair's sketches."""
        return torch.cat([self.sketches[part].prod(1).sum(1) for part in pairs.split(2**14)])

    def _distances(self, rows: Tensor) -> Tensor:
        """Measure from each row's first image to the rest: mainly shape, then colour and light."""
        tones = self._tones_of(rows)
        shape, colour, light = (
            ((features[:, 1:] - features[:, :1]).norm(dim=2) + 0.01).log()
            for features in (self.sketches[rows], tones[:, :, 1:].flatten(2), tones[:, :, 0])
        )
        return 3 * shape + colour + light / 2

    def _tones_of(self, rows: Tensor) -> Tensor:
        """Compute quantiles of brightness and of channel shares, which motion hardly changes."""
        missing = rows[self._tones[rows, 0, 0].isnan()].unique()
        for chunk in missing.split(4096) if len(missing) else ():
            values = gather(self.images, chunk)[:, :, 1::3, 1::3].flatten(2) + 8.0
            light = values.mean(1, keepdim=True)
            ordered = np.sort(torch.cat([light, values / light], 1).numpy())
            places = [int(quantile * ordered.shape[2]) for quantile in _QUANTILES]
            self._tones[chunk] = torch.from_numpy(ordered[:, :, places]).log()
        return self._tones[rows]


def is_beyond_chance(passed: int, tried: int, chance: float) -> bool:
    """Test whether so many passes have a binomial p-value below 1e-4."""
    if passed <= chance * tried:
        return False
    counts = torch.arange(passed, tried + 1, dtype=torch.float64)
    binomial = torch.distributions.Binomial(tried, torch.tensor(chance, dtype=torch.float64))
    return binomial.log_prob(counts).exp().sum().item() < 1e-4

"""Testing whether pairs of images are more alike than others of their class."""

import numpy as np
import torch
from torch import Tensor

from convnetlab.data.chunked import gather

_RIVALS = 63
_QUANTILES = 0.1, 0.5, 0.9


class Likeness:
    def __init__(self, images: Tensor, sketches: Tensor, labels: Tensor) -> None:
        self.images, self.sketches, self.labels = images, sketches, labels
        self._by_class, self._sizes = labels.argsort(stable=True), labels.bincount()
        self._places = self._by_class.argsort()
        self._tones = torch.full((len(images), 1 + images.shape[1], len(_QUANTILES)), torch.nan)

    def chances(self, pairs: Tensor, apart: Tensor) -> Tensor:
        """For each pair (P, 2), the chance that an unrelated image is as like the first.

        Its rivals are the next images of the second's class that have another value in `apart`. In
        the order of their hashes they are random, and yet stay the same as the data changes.
        """
        found, starts = [torch.empty(0)], self._sizes.cumsum(0) - self._sizes
        steps = torch.arange(1, 1 + _RIVALS)
        for part in pairs.split(2048) if len(pairs) else ():
            label = self.labels[part[:, 1:]]
            first, size = starts[label], self._sizes[label]
            rivals = self._by_class[first + (self._places[part[:, 1:]] - first + steps) % size]
            counts = (apart[rivals] != apart[part[:, :1]]) & (steps < size)
            distances = self._distances(torch.cat([part, rivals], 1))
            nearer = ((distances[:, 1:] <= distances[:, :1]) & counts).sum(1)
            found.append((1 + nearer) / (1 + counts.sum(1)))
        return torch.cat(found)

    def shape_similarities(self, pairs: Tensor) -> Tensor:
        return torch.cat([self.sketches[part].prod(1).sum(1) for part in pairs.split(2**14)])

    def _distances(self, rows: Tensor) -> Tensor:
        """From the first of each row to the others: in shape above all, then colour and light."""
        tones = self._tones_of(rows)
        shape, colour, light = (
            ((features[:, 1:] - features[:, :1]).norm(dim=2) + 0.01).log()
            for features in (self.sketches[rows], tones[:, :, 1:].flatten(2), tones[:, :, 0])
        )
        return 3 * shape + colour + light / 2

    def _tones_of(self, rows: Tensor) -> Tensor:
        """Quantiles of the brightness and of each channel's share, which motion hardly changes."""
        missing = rows[self._tones[rows, 0, 0].isnan()].unique()
        for some in missing.split(4096) if len(missing) else ():
            values = gather(self.images, some)[:, :, 1::3, 1::3].flatten(2) + 8.0
            light = values.mean(1, keepdim=True)
            ordered = np.sort(torch.cat([light, values / light], 1).numpy())
            places = [int(quantile * ordered.shape[2]) for quantile in _QUANTILES]
            self._tones[some] = torch.from_numpy(ordered[:, :, places]).log()
        return self._tones[rows]


def is_beyond_chance(passed: int, tried: int, chance: float) -> bool:
    """Whether luck would pass that many less than once in ten thousand times."""
    if passed <= chance * tried:
        return False
    counts = torch.arange(passed, tried + 1, dtype=torch.float64)
    luck = torch.distributions.Binomial(tried, torch.tensor(chance, dtype=torch.float64))
    return luck.log_prob(counts).exp().sum().item() < 1e-4

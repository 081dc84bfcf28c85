"""Hard example mining: batches that favour the examples with a high loss."""

import torch
from torch import Tensor

_UNSEEN = 1e30
_RANK_NOISE = 0.7  # added to ranks from 0 to 1; on CIFAR-10, 0.3 and 1.3 both did worse


class HardExampleSampler:
    """A sampler that ranks examples by their last training loss, so it needs no extra pass."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self.generator = generator
        self.losses = torch.full((count,), _UNSEEN, device=generator.device)

    def pick(self, rows: Tensor, count: int) -> Tensor:
        """Pick `count` of these rows: first those never seen, then mostly the hard ones."""
        losses = self.losses[rows]
        ranks = losses.argsort(stable=True).argsort() / len(rows)
        noise = _RANK_NOISE * torch.rand(len(rows), generator=self.generator, device=rows.device)
        picks = (ranks.masked_fill(losses == _UNSEEN, 2) + noise).topk(count).indices
        return rows[picks.sort().values]  # regularisers count on a shuffled batch

    def update(self, rows: Tensor, losses: Tensor) -> None:
        """Record the latest losses of these rows."""
        self.losses[rows] = losses

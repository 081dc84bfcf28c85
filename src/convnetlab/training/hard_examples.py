"""Spending the steps on the examples that the net still finds hard."""

import torch
from torch import Tensor

_UNSEEN = 1e30
_LUCK = 0.7  # beside ranks from 0 to 1; on CIFAR-10, 0.3 and 1.3 both did worse


class HardExampleSampler:
    """Each example is judged by its last training pass, which costs no pass of its own."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self.generator = generator
        self.losses = torch.full((count,), _UNSEEN, device=generator.device)

    def pick(self, rows: Tensor, count: int) -> Tensor:
        """So many of these rows: first those that were never seen, then mostly the hard ones."""
        losses = self.losses[rows]
        ranks = losses.argsort(stable=True).argsort() / len(rows)
        luck = _LUCK * torch.rand(len(rows), generator=self.generator, device=rows.device)
        picks = (ranks.masked_fill(losses == _UNSEEN, 2) + luck).topk(count).indices
        return rows[picks.sort().values]  # regularisers count on a shuffled batch

    def update(self, rows: Tensor, losses: Tensor) -> None:
        self.losses[rows] = losses

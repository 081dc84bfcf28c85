"""Weight averaging."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from convnetlab.utils.device import Number


class WeightAverage:
    """A moving average of the weights, over a window that is a share of the steps so far.

    A fixed decay would lag far behind in a short run.
    """

    def __init__(self, net: nn.Module, share: float) -> None:
        self.share, self.live = share, net.state_dict()
        floats = {name: value for name, value in self.live.items() if value.is_floating_point()}
        self.mean = {name: value.clone() for name, value in floats.items()} if share else {}

    def update_rate(self, step: int) -> float:
        """Return the share of the average that this step's weights make up."""
        return 1 / (1 + self.share * step)

    def update(self, rate: Number) -> None:
        """Move the average towards the net's current weights."""
        for name, mean in self.mean.items():
            mean.lerp_(self.live[name], rate)

    def weights(self) -> dict[str, Tensor]:
        """Return the net's state dict with the averaged weights."""
        return self.live | self.mean

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Load the averaged weights into the net, and restore its own on exit."""
        saved = {name: self.live[name].clone() for name in self.mean}
        for name, mean in self.mean.items():
            self.live[name].copy_(mean)
        yield
        for name, value in saved.items():
            self.live[name].copy_(value)

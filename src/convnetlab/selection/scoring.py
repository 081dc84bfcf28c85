"""A candidate that has been fitted, and how two of them compare."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from convnetlab.data.image_set import Splits
from convnetlab.tasks.calibration import class_weights
from convnetlab.tasks.predictions import Predictions, on_shared_images
from convnetlab.training.result import FitResult
from convnetlab.utils.errors import ConvnetlabError
from convnetlab.utils.stats import group_means, wilson_interval


@dataclass(eq=False)
class Scored:
    """A fitted candidate with its held-out scores."""

    name: str
    result: FitResult
    data: Splits
    """What it was fitted on: all the data, or a subset to compare probes on."""
    balance: float
    """How far its errors weigh all classes alike."""
    seconds_per_image: float = 0
    """For a prediction. It is measured only under a budget."""

    @property
    def held_out(self) -> Predictions:
        return self.result.held_out

    @cached_property
    def error(self) -> float:
        """The share of its held-out images that it gets wrong, with rare classes weighted up."""
        return self.error_of(self.held_out)

    @property
    def error_bound(self) -> float:
        """The upper end of its error's 95% interval."""
        count = len(self.held_out)
        return wilson_interval(self.error * count, count)[1] if count else 1

    def error_of(self, held_out: Predictions) -> float:
        """Compute the weighted error of some of its predictions."""
        return (
            (self._weights(held_out) * ~held_out.is_right).mean().item() if len(held_out) else 1.0
        )

    def losses_of(self, held_out: Predictions) -> Tensor:
        """Compute the weighted Brier score of each of these predictions."""
        return self._weights(held_out) * held_out.task.squared_errors(
            held_out.outputs, held_out.labels
        )

    def lead_over(self, other: "Scored") -> float:
        """Compute by how many standard errors its loss is lower, on the images both held out."""
        own, theirs = on_shared_images([self.held_out, other.held_out])
        if len(own.groups.unique()) < 2:
            return 0.0
        gains = group_means(
            (other.losses_of(theirs) - self.losses_of(own)).numpy(), own.groups.numpy()
        )
        return float(gains.mean() / (gains.std(ddof=1) / len(gains) ** 0.5 + 1e-9))

    def _weights(self, held_out: Predictions) -> Tensor:
        weights = class_weights(self.data.pool.class_counts(), self.balance)
        weights = weights[held_out.task.strata(held_out.labels)]
        return weights / weights.mean()


class Failure(NamedTuple):
    """A candidate that could not be fitted."""

    name: str
    error: ConvnetlabError
    """To raise if no other candidate is left."""
    reason: str

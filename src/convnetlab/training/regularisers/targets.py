"""Regularisers that soften the targets, some by mixing two images."""

from dataclasses import replace
from math import pi
from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

from convnetlab.data import transforms
from convnetlab.training.regularisers.base import Batch, Regulariser, RegulariserContext
from convnetlab.utils.pixels import as_float, size_of
from convnetlab.utils.settings import Probability, when_true


class Mixup(Regulariser):
    mixup: Annotated[NonNegativeFloat, when_true(0.2)] = 0
    """The α of the Beta(α, α) distribution of the partner's share."""

    @property
    def active(self) -> bool:
        return self.mixup > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        return _mix(batch, transforms.each(_beta(self.mixup, len(batch.images), context)))


class CutMix(Regulariser):
    cutmix: Annotated[NonNegativeFloat, when_true(1.0)] = 0
    """The α of the Beta(α, α) distribution of the pasted box's area."""

    @property
    def active(self) -> bool:
        return self.cutmix > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        count = len(batch.images)
        sides = _beta(self.cutmix, count, context).sqrt()
        pasted = transforms.boxes(size_of(batch.images), context.uniform(count, 2), sides)
        return _mix(batch, pasted.float())


class LabelSmoothing(Regulariser):
    label_smoothing: Annotated[Probability, when_true(0.1)] = 0

    @property
    def active(self) -> bool:
        return self.label_smoothing > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        spread = self.label_smoothing * context.task.chance
        return replace(batch, targets=batch.targets * (1 - self.label_smoothing) + spread)


def _mix(batch: Batch, shares: Tensor) -> Batch:
    """Blend each image with the one before it, which is random since the batch is shuffled."""
    images, targets = as_float(batch.images), batch.targets
    mixed_targets = targets.lerp(targets.roll(1, 0), shares.mean((2, 3)))
    return replace(batch, images=images.lerp(images.roll(1, 0), shares), targets=mixed_targets)


def _beta(alpha: float, count: int, context: RegulariserContext) -> Tensor:
    """Sample Beta(α, α) by Bailey's (1994) formula for Student's t with 2α degrees of freedom.

    PyTorch's own takes no generator.
    """
    radius = ((1 - context.uniform(count)) ** (-1 / alpha) - 1).sqrt()
    return (1 + (radius * context.uniform(count, high=pi).cos()).atan().sin()) / 2

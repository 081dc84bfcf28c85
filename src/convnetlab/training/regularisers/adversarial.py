"""Adversarial training."""

from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from convnetlab.attacks.norm_balls import BALLS, Norm, read_eps
from convnetlab.models.modules import evaluating
from convnetlab.training.regularisers.base import Batch, Regulariser, RegulariserContext
from convnetlab.utils.device import Hardware
from convnetlab.utils.pixels import as_float, channels_last


def _parse_eps(value: Any) -> float:
    return 8 / 255 if value is True else read_eps(value, "l2")  # the norm is checked later


class Adversarial(Regulariser):
    """Training on adversarial examples, which PGD makes from each batch."""

    adversarial: Annotated[float, BeforeValidator(_parse_eps)] = 0
    """The size ε of the perturbation."""
    adversarial_norm: Norm = "linf"
    adversarial_steps: PositiveInt = 3
    """Steps of PGD from a random start. One step is FGSM as in Wong et al. (2020)."""
    adversarial_share: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of each batch that is attacked."""

    @model_validator(mode="after")
    def _check_eps(self) -> Self:
        read_eps(self.adversarial, self.adversarial_norm)
        return self

    @property
    def active(self) -> bool:
        return self.adversarial > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        images = as_float(batch.images)
        count = max(1, round(self.adversarial_share * len(batch.rows)))
        ball = BALLS[self.adversarial_norm](images[:count], self.adversarial)
        pixels = ball.random_point(context.generator)
        labels = context.task.decide(batch.targets[:count])
        step_size = self.adversarial * min(1.25, 2 / self.adversarial_steps)
        # The weights move at every step, so the engine's frozen copy cannot serve here.
        with evaluating(context.net), Hardware.on(images.device).autocast():
            for _ in range(self.adversarial_steps):
                logits = context.net(channels_last(pixels.requires_grad_())).float()
                loss = context.task.log_odds_against(logits, labels).sum()
                [gradient] = torch.autograd.grad(loss, pixels)
                moved = pixels.detach().add(ball.steepest(gradient), alpha=step_size)
                pixels = ball.project(moved)
        return batch.with_images(torch.cat([pixels, images[count:]]))

"""How long a run is, and how its learning rate and image size change along it."""

from math import cos, pi
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from convnetlab.utils.pixels import Size
from convnetlab.utils.settings import Probability, Scales, Settings, when_true


class Schedule(Settings):
    """The settings for a run's length, batches, learning rate and image sizes."""

    epochs: NonNegativeInt = 0
    steps: NonNegativeInt = 0
    """The number of updates, instead of `epochs`."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    warmup: Probability = 0.05
    """The share of the run over which the rate rises."""
    hold: Probability = 0
    """The share of the rest for which it stays at its height."""
    decay: Literal["linear", "cosine", "step", "none"] = "linear"
    hard_examples: Annotated[int, Field(ge=1, le=10), when_true(2)] = 1
    """Each batch is picked from this many times as many images, favouring hard ones."""
    patience: NonNegativeInt = 0
    """Stop after this many epochs without a lower validation loss, and keep the best weights."""
    weight_averaging: Annotated[Probability, when_true(0.1)] = 0
    """The final weights are a moving average that reaches back about this share of the run."""
    scales: Annotated[Scales, Field(min_length=1)] = (1.0,)
    """The size of the images in each of as many equal parts of the run."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if bool(self.epochs) == bool(self.steps):
            raise ValueError("exactly one of epochs and steps must be above zero")
        return self

    def batches(self, examples: int) -> int:
        """Count the near-equal batches of an epoch. No image is dropped, and no batch has one."""
        return max(1, min(round(examples / self.batch_size), examples // 2))

    def total_steps(self, examples: int) -> int:
        return self.steps or self.epochs * self.batches(examples)

    def rate(self, step: int, total: int) -> float:
        """Return the factor on the full learning rate at a step, counted from 0."""
        warmup_steps = int(self.warmup * total)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        done = max(0, (step - warmup_steps) / (total - warmup_steps) - self.hold) / (1 - self.hold)
        return {
            "linear": 1 - done,
            "cosine": (1 + cos(pi * done)) / 2,
            "step": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
            "none": 1.0,
        }[self.decay]

    def size(self, full: Size, step: int, total: int) -> Size:
        """Return the image size at a step, as `scales` says."""
        # Counted from the end, so that even the shortest run finishes at the last scale.
        scale = self.scales[-1 - (total - 1 - step) * len(self.scales) // total]
        return max(2, round(full[0] * scale)), max(2, round(full[1] * scale))

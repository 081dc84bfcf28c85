"""Images that a model is sure of for no good reason (Szegedy et al. 2013; Nguyen et al. 2015)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convnetlab.attacks.norm_balls import LEVEL
from convnetlab.models.gradients.arguments import Classes, as_classes, as_pixels, input_shape
from convnetlab.models.gradients.engine import GradientEngine, step_along
from convnetlab.tasks.base import Task
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import as_bytes, as_float
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.seeding import stream
from convnetlab.utils.terminal import show_bars


@dataclass(frozen=True, eq=False, repr=False)
class Fooling(Displayable):
    image: Tensor
    """(C, H, W), with the values of an 8-bit file."""
    success: bool
    """False if the step limit came first."""
    confidence: float
    """The probability that the model gives the target."""
    steps: int
    start: Tensor
    start_logits: Tensor
    logits: Tensor
    task: Task

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def distance(self) -> float:
        """The L2 length of the change."""
        return (self.image - self.start).norm().item()

    def __repr__(self) -> str:
        outcome = "reached" if self.success else "failed at"
        return f"Fooling({outcome} {self.confidence:.1%} after {self.steps} steps)"


@torch.inference_mode(False)
def fool(
    model: nn.Module,
    target: Classes,
    *,
    start: Any = None,
    confidence: float = 0.99,
    penalty: float = 1e-3,
    steps: int = 1000,
    shape: tuple[int, int, int] | None = None,
    seed: int = 0,
    progress: ProgressCallback = show_bars,
) -> Fooling:
    """Descend on cross-entropy + (penalty / 2)·‖x − start‖² until `target` has this confidence.

    Without `start` it begins from noise, of `shape` (C, H, W) unless the model is a Classifier.
    """
    if not 0 < confidence < 1:
        raise InputError(
            f"The confidence must lie between 0 and 1, as 0.99 does, not {confidence}."
        )
    if not penalty >= 0 or steps < 1:
        raise InputError("The penalty must be zero or more, and steps at least 1.")
    if start is None:
        start = torch.rand(input_shape(model, shape), generator=stream(seed, "fooling"))
    origin = as_float(as_bytes(as_pixels(start)))
    if len(origin) != 1:
        raise InputError(f"Give one image to start from, not {len(origin)}.")
    engine, home = GradientEngine(model, origin), origin.device
    origin, wanted = origin.to(engine.device), as_classes(target, model, engine, 1)

    task = engine.task

    def probability(logits: Tensor) -> float:
        return task.likelihood(task.activate(logits), wanted).item()

    pixels = origin
    with track(progress, "Fooling", steps) as advance:
        for step in range(steps + 1):
            image = as_float(as_bytes(pixels))  # as it would be saved
            logits, gradient = engine.gradient(image, task.log_odds_against, wanted)
            seems_done = probability(logits) >= confidence
            if step == steps or (seems_done and probability(engine.verdict(image)) >= confidence):
                break
            slope = task.log_odds_against(logits, wanted).sigmoid() * gradient + penalty * (
                pixels - origin
            )
            # Short steps at first, or an easy target is overshot before the penalty has a say.
            pixels = step_along(pixels, -slope, LEVEL * min(0.1 + step / 200, 1 - step / steps))
            advance(1)
    before, after = (engine.verdict(x).to(home) for x in (origin, image))
    reached = probability(after.to(engine.device))
    return Fooling(
        image[0].to(home),
        reached >= confidence,
        reached,
        step,
        origin[0].to(home),
        before[0],
        after[0],
        task,
    )

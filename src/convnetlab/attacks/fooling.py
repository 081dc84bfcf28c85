"""Fooling images: confidently misclassified ones (Szegedy et al. 2013; Nguyen et al. 2015)."""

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
    """The result of `fool`: the image, and the model's logits before and after."""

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
        """The L2 norm of the change."""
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
    """Optimise an image until the model gives `target` this confidence.

    It descends on cross-entropy + (penalty / 2)·‖x − start‖². Without `start` it begins from
    noise, of `shape` (C, H, W) unless the model is a Classifier.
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
    engine, input_device = GradientEngine(model, origin), origin.device
    origin, target_class = origin.to(engine.device), as_classes(target, model, engine, 1)

    task = engine.task

    def probability(logits: Tensor) -> float:
        return task.likelihood(task.activate(logits), target_class).item()

    pixels = origin
    with track(progress, "Fooling", steps) as advance:
        for step in range(steps + 1):
            image = as_float(as_bytes(pixels))  # as it would be saved
            logits, gradient = engine.gradient(image, task.log_odds_against, target_class)
            done = probability(logits) >= confidence
            if step == steps or (done and probability(engine.predict_logits(image)) >= confidence):
                break
            loss_scale = task.log_odds_against(logits, target_class).sigmoid()
            loss_gradient = loss_scale * gradient + penalty * (pixels - origin)
            # Short steps at first, or an easy target is overshot before the penalty acts.
            step_size = LEVEL * min(0.1 + step / 200, 1 - step / steps)
            pixels = step_along(pixels, -loss_gradient, step_size)
            advance(1)
    before, after = (engine.predict_logits(x).to(input_device) for x in (origin, image))
    final_confidence = probability(after.to(engine.device))
    return Fooling(
        image[0].to(input_device),
        final_confidence >= confidence,
        final_confidence,
        step,
        origin[0].to(input_device),
        before[0],
        after[0],
        task,
    )

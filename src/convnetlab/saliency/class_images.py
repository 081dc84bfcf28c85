"""Class visualisation by gradient ascent on the pixels (Simonyan et al. 2014)."""

import torch
from torch import Tensor, nn

from convnetlab.models.gradients.arguments import Classes, as_classes, input_shape
from convnetlab.models.gradients.engine import GradientEngine, class_score, step_along
from convnetlab.utils.errors import InputError
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.terminal import show_bars

_FIRST_STEP = 0.02  # for a typical pixel


@torch.inference_mode(False)
def class_image(
    model: nn.Module,
    target: Classes,
    *,
    penalty: float = 0.1,
    steps: int = 200,
    shape: tuple[int, int, int] | None = None,
    progress: ProgressCallback = show_bars,
) -> Tensor:
    """Find the image (C, H, W) that maximises the class's score − (penalty / 2)·‖x − grey‖²."""
    if not penalty >= 0 or steps < 1:
        raise InputError("The penalty must be zero or more, and steps at least 1.")
    pixels = torch.full(input_shape(model, shape), 0.5)
    engine = GradientEngine(model, pixels)
    pixels, classes = pixels.to(engine.device), as_classes(target, model, engine, 1)
    with track(progress, "Drawing the class", steps) as advance:
        for step in range(steps):
            gradient = engine.gradient(pixels, class_score, classes)[1] - penalty * (pixels - 0.5)
            pixels = step_along(pixels, gradient, _FIRST_STEP * (1 - step / steps))
            advance(1)
    return pixels[0].cpu()

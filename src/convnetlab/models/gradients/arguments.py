"""Checking the images and classes that users give."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from convnetlab.models.classifier import Classifier
from convnetlab.models.gradients.engine import GradientEngine
from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.pixels import as_float

logger = logging.getLogger(__name__)

Classes = int | str | Tensor | Any
"""One class for all images or one for each, by position or by a Classifier's name for it."""


def as_pixels(images: Any) -> Tensor:
    """Check a batch or one image, and return a float copy (N, C, H, W)."""
    try:
        pixels = as_float(torch.as_tensor(images).detach()).float().clone()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"Give images as a tensor, not a {type(images).__name__}: for a file, "
            "read_image(path); for an ImageSet, its .images."
        ) from None
    pixels = pixels[None] if pixels.ndim == 3 else pixels
    if pixels.ndim != 4 or not pixels.numel():
        raise InputError(f"Give images as (N, C, H, W), not {tuple(pixels.shape)}.")
    low, high = pixels.min().item(), pixels.max().item()
    if not -1e-6 <= low <= high <= 1 + 1e-6:
        raise InputError(
            f"Pixels must lie in [0, 1], and these run from {low:g} to {high:g}. Divide by 255 if "
            "need be, and leave any normalisation to the model."
        )
    return pixels.clamp_(0, 1)


def as_classes(classes: Classes, model: nn.Module, engine: GradientEngine, count: int) -> Tensor:
    """Convert class names or positions to positions (count,), on the engine's device."""
    values = classes.tolist() if hasattr(classes, "tolist") else classes
    values = list(values) if isinstance(values, list | tuple) else [values] * count
    if len(values) != count:
        raise InputError(f"There are {count} images but {len(values)} classes.")
    names = list(getattr(model, "classes", ()))
    for value in values:
        if isinstance(value, str) and not names:
            raise InputError(f"This model has no class names. Give '{value}' by its position.")
        if isinstance(value, str) and value not in names:
            raise unknown("class", value, names)
        if not isinstance(value, str) and not (
            type(value) is int and 0 <= value < len(engine.task.classes)
        ):
            raise InputError(
                f"Unknown class {value}. Positions run from 0 to {len(engine.task.classes) - 1}."
            )
    numbers = {value for value in values if not isinstance(value, str)}
    if any(str(number) in names and names[number] != str(number) for number in numbers):
        logger.warning(
            f"Numbers are taken as positions among the classes {some(names)}. Give names as text."
        )
    positions = [names.index(value) if isinstance(value, str) else value for value in values]
    return torch.tensor(positions, device=engine.device)


def classes_to_explain(
    target: Classes, model: nn.Module, engine: GradientEngine, pixels: Tensor
) -> Tensor:
    """Return the target's positions or, without a target, the model's own answers."""
    if target is None:
        return engine.task.answer(engine.logits(pixels))
    return as_classes(target, model, engine, len(pixels))


def input_shape(model: nn.Module, shape: tuple[int, int, int] | None) -> tuple[int, ...]:
    """Return the shape of a batch of one image, for an optimisation that is given no image."""
    if shape:
        return 1, *shape
    if not isinstance(model, Classifier):
        raise InputError("Say what size of image this module takes, as in shape=(3, 32, 32).")
    return 1, model.format.channels, *model.input_size

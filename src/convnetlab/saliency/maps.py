"""Saliency maps: one fp32 value for each pixel."""

import inspect
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor, nn

from convnetlab.data.transforms import each
from convnetlab.models.gradients.arguments import Classes, as_pixels, classes_to_explain
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.saliency.gradcam import gradcam
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.pixels import size_of
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.seeding import stream
from convnetlab.utils.terminal import show_bars


class Maps(Tensor, Displayable):
    """A tensor (N, H, W) of saliency maps, with their images. Operations return plain tensors."""

    images: Tensor
    titles: list[str]

    __torch_function__ = nn.Parameter.__torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def gradient(engine: GradientEngine, pixels: Tensor, classes: Tensor) -> Tensor:
    """Take the class score's absolute gradient, largest over channels (Simonyan et al. 2014)."""
    return engine.gradient(pixels, class_score, classes)[1].abs().amax(1)


def loss(engine: GradientEngine, pixels: Tensor, classes: Tensor) -> Tensor:
    """Take the cross-entropy's absolute gradient. Beyond 99.9% confidence it fades no further."""
    logits, gradients = engine.gradient(pixels, engine.task.log_odds_against, classes)
    loss_scale = engine.task.log_odds_against(logits, classes).sigmoid().clamp_min(1e-3)
    return (each(loss_scale) * gradients).abs().amax(1)


def smoothgrad(
    engine: GradientEngine,
    pixels: Tensor,
    classes: Tensor,
    *,
    steps: int = 32,
    noise: float = 0.15,
    seed: int = 0,
) -> Tensor:
    """Average the absolute gradient over noisy copies of each image (Smilkov et al. 2017)."""
    # All images share the noise, so that one's map does not depend on the others.
    draws = noise * torch.randn(steps, *pixels.shape[1:], generator=stream(seed, "smoothgrad"))
    draws = draws.to(pixels.device)
    gradients = (
        _score_gradients(engine, image + draws, target)
        for image, target in zip(pixels, classes, strict=True)
    )
    return torch.stack([per_copy.abs().mean(0).amax(0) for per_copy in gradients])


def integrated(
    engine: GradientEngine, pixels: Tensor, classes: Tensor, *, steps: int = 32, fill: float = 0.0
) -> Tensor:
    """Integrate the gradients from a plain image to each image (Sundararajan et al. 2017)."""
    places, weights = (each(torch.from_numpy(values).to(pixels)) for values in leggauss(steps))
    maps = []
    for change, target in zip(pixels - fill, classes, strict=True):
        gradients = _score_gradients(engine, fill + (places + 1) / 2 * change, target)
        maps.append(((gradients * weights).sum(0) / 2 * change).sum(0))
    return torch.stack(maps)


def occlusion(
    engine: GradientEngine,
    pixels: Tensor,
    classes: Tensor,
    *,
    window: int = 0,
    stride: int = 0,
    fill: float = 0.5,
) -> Tensor:
    """Average the score's drop over the plain patches that hide a pixel (Zeiler, Fergus 2014)."""
    size = size_of(pixels)
    window = window or max(1, min(size) // 4)
    stride = stride or max(1, window // 2)
    if not stride <= window <= min(size):
        raise InputError(
            f"Occlusion needs stride ≤ window ≤ {min(size)}, the images' shorter side."
        )
    clean_scores = class_score(engine.logits(pixels), classes)
    drops, counts = torch.zeros_like(pixels[:, 0]), torch.zeros_like(pixels[0, 0])
    places = list(product(*(range(0, side - window + stride, stride) for side in size)))
    for chunk in _chunks(places, max(1, engine.batch_size // len(pixels))):
        patches = [(slice(y, y + window), slice(x, x + window)) for y, x in chunk]
        occluded = torch.cat([pixels] * len(patches))
        for copies, (rows, columns) in zip(occluded.split(len(pixels)), patches, strict=True):
            copies[:, :, rows, columns] = fill
        scores = class_score(engine.logits(occluded), classes.repeat(len(patches)))
        for drop, (rows, columns) in zip(
            clean_scores - scores.view(len(patches), -1), patches, strict=True
        ):
            drops[:, rows, columns] += drop.view(-1, 1, 1)
            counts[rows, columns] += 1
    return drops / counts


METHODS: dict[str, Callable[..., Tensor]] = {
    "gradient": gradient,
    "loss": loss,
    "smoothgrad": smoothgrad,
    "integrated": integrated,
    "gradcam": gradcam,
    "occlusion": occlusion,
}


@torch.inference_mode(False)
def explain(
    model: nn.Module,
    images: Any,
    target: Classes = None,
    *,
    method: str = "gradient",
    progress: ProgressCallback = show_bars,
    **options: Any,
) -> Maps:
    """Compute saliency maps (N, H, W) for `target`, by default for the model's own answer."""
    check_method(method, options)
    pixels = as_pixels(images)
    engine, input_device = GradientEngine(model, pixels, fold="layer" not in options), pixels.device
    pixels = pixels.to(engine.device)
    classes = classes_to_explain(target, model, engine, pixels)
    maps = []
    with track(progress, "Explaining", len(pixels)) as advance:
        for rows in torch.arange(len(pixels)).split(4 * engine.batch_size):
            maps.append(METHODS[method](engine, pixels[rows], classes[rows], **options))
            advance(len(rows))
    result = torch.cat(maps).contiguous().to(input_device).as_subclass(Maps)
    names = engine.task.classes
    result.images, result.titles = pixels.to(input_device), [names[k] for k in classes.tolist()]
    return result


def check_method(method: str, options: dict[str, Any]) -> None:
    """Raise an error for an unknown saliency method, or an option that it cannot take."""
    if method not in METHODS:
        raise unknown("saliency method", method, METHODS)
    known = list(inspect.signature(METHODS[method]).parameters.values())[3:]
    defaults = {parameter.name: parameter.default for parameter in known}
    for name, value in options.items():
        if name not in defaults:
            raise InputError(
                f"{method} has no option '{name}'. It has: {', '.join(defaults) or 'none'}."
            )
        kind = int | float if isinstance(defaults[name], float) else type(defaults[name])
        least = 1 if name == "steps" else 0
        if not isinstance(value, kind) or (not isinstance(value, str) and not value >= least):
            raise InputError(f"Cannot use {name} = {value!r}. Its default is {defaults[name]!r}.")


def _score_gradients(engine: GradientEngine, copies: Tensor, target: Tensor) -> Tensor:
    return engine.gradient(copies, class_score, target.expand(len(copies)))[1]


def _chunks(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))

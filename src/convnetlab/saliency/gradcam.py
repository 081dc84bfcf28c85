"""Grad-CAM (Selvaraju et al. 2017), with an automatic choice of layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.models.backbones.patches import Projection
from convnetlab.models.classifier import Classifier, Ensemble
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.utils.device import repeatable
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.pixels import Size, resize, size_of


class _LayerOutput(NamedTuple):
    layer: nn.Module
    call: int
    """A layer may run more than once."""
    shape: torch.Size


@repeatable()
def gradcam(engine: GradientEngine, pixels: Tensor, classes: Tensor, *, layer: str = "") -> Tensor:
    """Compute Grad-CAM maps. An ensemble's map is the weighted mean of its members'.

    `layer` is a name from `named_modules`.
    """
    layers = dict(engine.model.named_modules())
    if layer and layer not in layers:
        raise unknown("layer", layer, layers)
    net_maps = partial(
        _net_maps, layer=layers.get(layer) if layer else None, batch_size=engine.batch_size
    )
    return _model_maps(engine.model, engine.layout(pixels), classes, net_maps)


def _model_maps(
    model: nn.Module, pixels: Tensor, classes: Tensor, net_maps: Callable[..., Tensor]
) -> Tensor:
    if not isinstance(model, Classifier):
        return net_maps(model, pixels, classes)
    with torch.enable_grad():
        inputs = pixels.detach().requires_grad_()
        view = model.views(inputs)[0]
    if isinstance(model.net, Ensemble):
        member_maps = [_model_maps(m, view.detach(), classes, net_maps) for m in model.net]
        weights = model.net.weights or [1 / len(member_maps)] * len(member_maps)
        maps = torch.tensordot(pixels.new_tensor(weights), torch.stack(member_maps), 1)
    else:
        maps = net_maps(model.net, view.detach(), classes) / model.temperature

    def to_image_space(values: Tensor) -> Tensor:  # from what the net sees to the whole image
        [spread] = torch.autograd.grad(view, inputs, values.expand_as(view), retain_graph=True)
        return spread.sum(1)

    return to_image_space(maps[:, None]) / to_image_space(maps.new_ones(())).clamp_min(1e-12)


def _net_maps(
    net: nn.Module, pixels: Tensor, classes: Tensor, layer: nn.Module | None, batch_size: int
) -> Tensor:
    outputs = _trace(net, pixels[:1])
    grid = next(
        ((o.shape[-2], o.shape[-1]) for o in outputs if isinstance(o.layer, nn.Conv2d)), None
    )
    if grid is None:
        raise InputError("Grad-CAM needs a ConvNet or a vision transformer. Try smoothgrad.")
    named = [output for output in outputs if output.layer is layer]
    patches = [output for output in outputs if isinstance(output.layer, Projection)]
    backbone = outputs[: outputs.index(patches[0])] if patches else outputs
    chosen = named[-1] if named else _choose_layer(backbone, grid)
    if (layer and not named) or not _is_spatial(chosen.shape, grid):
        raise InputError("A named layer must give maps or patch tokens, and be in no ensemble.")
    batches = zip(pixels.split(batch_size), classes.split(batch_size), strict=True)
    layers = [chosen] if named else [chosen, *patches]
    return torch.cat([_batch_maps(net, batch, targets, layers, grid) for batch, targets in batches])


def _batch_maps(
    net: nn.Module, pixels: Tensor, classes: Tensor, chosen: list[_LayerOutput], grid: Size
) -> Tensor:
    """Add up the evidence in the chosen layers. A head on patches reads several."""
    activations: list[Tensor] = []

    def capture(call: int, calls: Iterator[int], *arguments: Any) -> Tensor | None:
        if next(calls) != call:
            return None
        activations.append(arguments[-1].detach().requires_grad_())  # the backward pass stops here
        return activations[-1].clone()  # an in-place ReLU may follow

    with torch.enable_grad(), ExitStack() as hooks:
        for layer, call, _ in chosen:
            hooks.enter_context(layer.register_forward_hook(partial(capture, call, count())))
        gradients = torch.autograd.grad(class_score(net(pixels), classes).sum(), activations)
    parts = []
    for values, slopes in zip(activations, gradients, strict=True):
        channel_weights = _as_maps(slopes, grid).mean((2, 3), keepdim=True)
        parts.append((_as_maps(values.detach(), grid) * channel_weights).sum(1, keepdim=True))
    evidence = torch.stack([resize(part, size_of(parts[-1])) for part in parts]).sum(0)
    # Where all the evidence is negative, the least negative is still where the net looks.
    floor = evidence.amin((2, 3), keepdim=True) * (evidence.amax((2, 3), keepdim=True) <= 0)
    return F.interpolate((evidence - floor).relu(), size_of(pixels), mode="bilinear")[:, 0]


def _trace(net: nn.Module, pixels: Tensor) -> list[_LayerOutput]:
    """Run the net and list every layer's output shape, in the order in which the layers finish."""
    outputs: list[_LayerOutput] = []

    def record(calls: Iterator[int], layer: nn.Module, _: object, output: object) -> None:
        outputs.append(_LayerOutput(layer, next(calls), getattr(output, "shape", torch.Size())))

    with ExitStack() as hooks, torch.no_grad():
        for layer in net.modules():
            hooks.enter_context(layer.register_forward_hook(partial(record, count())))
        net(pixels)
    return outputs


def _choose_layer(outputs: list[_LayerOutput], grid: Size) -> _LayerOutput:
    """Choose the last maps larger than one pixel or, in a transformer, the last attention's input.

    After that attention, patches may no longer matter.
    """
    attention = [n for n, o in enumerate(outputs) if type(o.layer).__name__.endswith("Attention")]
    for output in reversed(outputs[: attention[-1]] if attention else []):
        is_norm = isinstance(output.layer, nn.LayerNorm) and len(output.shape) == 3
        if is_norm and _is_spatial(output.shape, grid):
            return output
    maps = [output for output in outputs if len(output.shape) == 4]
    return max(reversed(maps), key=lambda output: output.shape[2:].numel() > 1)


def _is_spatial(shape: torch.Size, grid: Size) -> bool:
    return len(shape) == 4 or (len(shape) == 3 and shape[1] >= grid[0] * grid[1])


def _as_maps(values: Tensor, grid: Size) -> Tensor:
    """Convert to (N, C, H, W), from that, square (N, H, W, C), or tokens that end in patches."""
    if values.ndim == 3:
        return values[:, -grid[0] * grid[1] :].unflatten(1, grid).movedim(3, 1)
    _, first, second, third = values.shape
    return values.movedim(3, 1) if first == second and third > 4 * second else values

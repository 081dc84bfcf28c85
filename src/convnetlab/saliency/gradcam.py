"""Grad-CAM (Selvaraju et al. 2017), on a layer that it finds for itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.models.classifier import Classifier, Ensemble
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.utils.device import repeatable
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.pixels import Size, size_of


class _Output(NamedTuple):
    layer: nn.Module
    call: int
    """A layer may run more than once."""
    shape: torch.Size


@repeatable()
def gradcam(engine: GradientEngine, pixels: Tensor, classes: Tensor, *, layer: str = "") -> Tensor:
    """`layer` is a name from `named_modules`. An ensemble's map is the mean of its members'."""
    layers = dict(engine.model.named_modules())
    if layer and layer not in layers:
        raise unknown("layer", layer, layers)
    of_net = partial(
        _of_net, layer=layers.get(layer) if layer else None, batch_size=engine.batch_size
    )
    return _of_model(engine.model, engine.layout(pixels), classes, of_net)


def _of_model(
    model: nn.Module, pixels: Tensor, classes: Tensor, of_net: Callable[..., Tensor]
) -> Tensor:
    if not isinstance(model, Classifier):
        return of_net(model, pixels, classes)
    with torch.enable_grad():
        inputs = pixels.detach().requires_grad_()
        view = model.views(inputs)[0]
    if isinstance(model.net, Ensemble):
        maps = torch.stack([_of_model(m, view.detach(), classes, of_net) for m in model.net]).mean(
            0
        )
    else:
        maps = of_net(model.net, view.detach(), classes) / model.temperature

    def carried_back(values: Tensor) -> Tensor:  # from what the net sees to the whole image
        return torch.autograd.grad(view, inputs, values.expand_as(view), retain_graph=True)[0].sum(
            1
        )

    return carried_back(maps[:, None]) / carried_back(maps.new_ones(())).clamp_min(1e-12)


def _of_net(
    net: nn.Module, pixels: Tensor, classes: Tensor, layer: nn.Module | None, batch_size: int
) -> Tensor:
    outputs = _trace(net, pixels[:1])
    grid = next(
        ((o.shape[-2], o.shape[-1]) for o in outputs if isinstance(o.layer, nn.Conv2d)), None
    )
    if grid is None:
        raise InputError("Grad-CAM needs a ConvNet or a vision transformer. Try smoothgrad.")
    named = [output for output in outputs if output.layer is layer]
    chosen = named[-1] if named else _choose(outputs, grid)
    if (layer and not named) or not _is_spatial(chosen.shape, grid):
        raise InputError("A named layer must give maps or patch tokens, and be in no ensemble.")
    batches = zip(pixels.split(batch_size), classes.split(batch_size), strict=True)
    return torch.cat([_of_batch(net, batch, own, chosen, grid) for batch, own in batches])


def _of_batch(
    net: nn.Module, pixels: Tensor, classes: Tensor, chosen: _Output, grid: Size
) -> Tensor:
    calls, held = count(), []

    def tap(_: nn.Module, __: object, output: Tensor) -> Tensor | None:
        if next(calls) != chosen.call:
            return None
        held.append(output.detach().requires_grad_())  # so nothing before it is differentiated
        return held[0].clone()  # an in-place ReLU may follow

    with torch.enable_grad(), chosen.layer.register_forward_hook(tap):
        [slopes] = torch.autograd.grad(class_score(net(pixels), classes).sum(), held)
    values, slopes = (_as_maps(tensor.detach(), grid) for tensor in (held[0], slopes))
    evidence = (values * slopes.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
    # Where all the evidence is negative, the least negative is still where the net looks.
    floor = evidence.amin((2, 3), keepdim=True) * (evidence.amax((2, 3), keepdim=True) <= 0)
    return F.interpolate((evidence - floor).relu(), size_of(pixels), mode="bilinear")[:, 0]


def _trace(net: nn.Module, pixels: Tensor) -> list[_Output]:
    """Every layer's output, in the order in which they finish."""
    outputs: list[_Output] = []

    def note(calls: Iterator[int], layer: nn.Module, _: object, output: object) -> None:
        outputs.append(_Output(layer, next(calls), getattr(output, "shape", torch.Size())))

    with ExitStack() as hooks, torch.no_grad():
        for layer in net.modules():
            hooks.enter_context(layer.register_forward_hook(partial(note, count())))
        net(pixels)
    return outputs


def _choose(outputs: list[_Output], grid: Size) -> _Output:
    """In a transformer, what the last attention reads: after it, patches may no longer matter.

    In a ConvNet, the last maps that are more than one pixel.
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
    """(N, C, H, W), from that, from square (N, H, W, C), or from tokens that end in patches."""
    if values.ndim == 3:
        return values[:, -grid[0] * grid[1] :].unflatten(1, grid).movedim(3, 1)
    _, first, second, third = values.shape
    return values.movedim(3, 1) if first == second and third > 4 * second else values

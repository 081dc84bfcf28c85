"""Folding batch normalisation into the convolution before it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


@torch.no_grad()
def fold_batch_norms(model: nn.Module, pixels: Tensor) -> None:
    """Fold each batch norm into the convolution before it, in place.

    One pass over `pixels` finds the pairs, in any net. It cannot see a convolution's output being
    read elsewhere too: compare the results afterwards.
    """
    latest: list[tuple[nn.Module, Tensor]] = []
    pairs: dict[str, nn.Module] = {}

    def after_convolution(layer: nn.Module, _: object, output: Tensor) -> None:
        latest[:] = [(layer, output)]

    def before_norm(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        pairs.update((name, layer) for layer, output in latest if output is inputs[0])

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(after_convolution))
            elif isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
                hooks.enter_context(layer.register_forward_pre_hook(partial(before_norm, name)))
        model(pixels)
    for name, convolution in pairs.items():
        model.set_submodule(name, _fold(convolution, model.get_submodule(name)))


def _fold(convolution: Any, norm: Any) -> nn.Module:
    """Fold `norm` into `convolution`, and return what is left: timm's also hold an activation."""
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    folded = fuse_conv_bn_weights(convolution.weight, convolution.bias, *statistics)
    convolution.weight, convolution.bias = folded
    return getattr(norm, "act", nn.Identity())

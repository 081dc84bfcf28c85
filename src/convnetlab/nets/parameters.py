"""Telling nets and their parameters apart."""

import hashlib
import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import nn


def trainable(net: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def trainable_weights(net: nn.Module) -> list[nn.Parameter]:
    """Filters and matrices: not biases, normalisation layers or frozen layers."""
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    weights = {layer.weight for layer in layers}
    return [parameter for parameter in trainable(net) if parameter in weights]


def first_convolution(net: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def set_training_mode(net: nn.Module) -> None:
    """Like `net.train()`, except that a frozen normalisation layer's statistics stay frozen too."""
    for layer in net.train().modules():
        if getattr(layer, "track_running_stats", False) and layer.affine and not trainable(layer):
            layer.eval()


def digest_of(net: nn.Module, *facts: object) -> str:
    """Changes with the net's weights, layers and code, and with the `facts`."""
    digest = hashlib.sha256(ascii((net, facts)).encode())
    for tensor in net.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    for layer in net.modules():
        settings = vars(layer).items()
        plain = {k: v for k, v in settings if isinstance(v, int | float | str | tuple)}
        plain.pop("training")
        digest.update(
            ascii((plain, _source(getattr(type(layer), "groups", type(layer).forward)))).encode()
        )
    return digest.hexdigest()[:32]


@cache
def _source(method: Any) -> str:
    with suppress(OSError, TypeError):  # it is not always at hand
        return inspect.getsource(method)
    return ""

"""Helpers that work on any `nn.Module`."""

import copy
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def copy_of(
    net: Module, *, frozen: bool = False, replacing: Mapping[nn.Module, nn.Module] | None = None
) -> Module:
    """Copy a net, with other layers in the place of some if `replacing` says so.

    A `frozen` copy is for evaluation only, so its parameters share the original's memory.
    """
    # `deepcopy` alone refuses a module that holds a computed tensor, such as its last output.
    stored = (value for layer in net.modules() for value in vars(layer).values())
    memo: dict[int, Any] = {id(old): new for old, new in (replacing or {}).items()}
    memo |= {id(v): v.detach().clone() for v in stored if isinstance(v, Tensor) and not v.is_leaf}
    if not frozen:
        return copy.deepcopy(net, memo)
    shareable = (p for p in net.parameters() if type(p) is nn.Parameter and not p.is_inference())
    memo |= {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in shareable}
    return copy.deepcopy(net, memo).float().eval().requires_grad_(False)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode for a block, then restore each layer's own mode."""
    in_training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


def trainable(net: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def trainable_weights(net: nn.Module) -> list[nn.Parameter]:
    """List the filters and matrices to train: no biases, normalisation or frozen layers."""
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    weights = {layer.weight for layer in layers}
    return [parameter for parameter in trainable(net) if parameter in weights]


def first_convolution(net: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)


def set_training_mode(net: nn.Module) -> None:
    """Call `net.train()`, but keep the statistics of frozen normalisation layers frozen."""
    for layer in net.train().modules():
        if getattr(layer, "track_running_stats", False) and layer.affine and not trainable(layer):
            layer.eval()


def digest_of(net: nn.Module, *facts: object) -> str:
    """Hash the net's weights, layers and code, together with the `facts`."""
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

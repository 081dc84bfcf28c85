"""A private copy of a model whose weights no longer change, and that is faster for it."""

import copy
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from convnetlab.device import Hardware
from convnetlab.freezing.folding import fold_batch_norms
from convnetlab.freezing.packing import pack_weights
from convnetlab.freezing.stem import restack_stem
from convnetlab.pixels import channels_last

Net = TypeVar("Net", bound=nn.Module)


def copy_of(net: Net, *, frozen: bool = False) -> Net:
    """A `frozen` copy is for evaluation only, so its parameters can share the original's memory."""
    # `deepcopy` alone refuses a module that holds a computed tensor, such as its last output.
    held = (value for layer in net.modules() for value in vars(layer).values())
    given = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    if not frozen:
        return copy.deepcopy(net, given)
    shareable = (p for p in net.parameters() if type(p) is nn.Parameter and not p.is_inference())
    given |= {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in shareable}
    return copy.deepcopy(net, given).float().eval().requires_grad_(False)


@torch.no_grad()
def fast_copy(
    model: nn.Module, example: Tensor, expected: Tensor, hardware: Hardware, *, fold: bool = True
) -> nn.Module | None:
    """A copy for channels-last batches, or None if that would not give the `expected` output.

    `view` fails on channels-last maps, and computed weights do not fold. Without `fold`, every
    layer keeps its name and its output.
    """
    with suppress(Exception):
        fast = copy_of(model, frozen=True).to(memory_format=torch.channels_last)
        example = channels_last(example)
        if fold:
            fold_batch_norms(fast, example)
            restack_stem(fast)
        if (fast(example) - expected).abs().max() <= 1e-3 * expected.abs().max():
            pack_weights(fast, hardware)
            return fast
    return None

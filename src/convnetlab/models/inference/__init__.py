"""Inference optimisation: a private copy of a model, made faster since its weights are fixed."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from convnetlab.models.inference.folding import fold_batch_norms
from convnetlab.models.inference.packing import pack_weights
from convnetlab.models.inference.stem import restack_stem
from convnetlab.models.modules import copy_of
from convnetlab.utils.device import Hardware
from convnetlab.utils.pixels import channels_last


@torch.no_grad()
def optimised_copy(
    model: nn.Module, example: Tensor, expected: Tensor, hardware: Hardware, *, fold: bool = True
) -> nn.Module | None:
    """Make a faster copy for channels-last batches, or None if it misses the `expected` output.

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

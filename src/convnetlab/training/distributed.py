"""Data-parallel training over torchrun's ranks, and its stand-in for a single process.

Every rank draws the same whole batch and takes its own part, and batch normalisation counts all
parts. So the ranks compute what one process would.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from convnetlab.utils.device import at_least_fp32, cpu_threads
from convnetlab.utils.errors import InputError

_TIMEOUT = timedelta(days=1)  # rank 0 may be reading images or computing features for long


class SingleProcess:
    """One process that takes each step alone. It is the interface of `DistributedContext` too."""

    rank, size = 0, 1

    def broadcast(self, message: Any = None) -> Any:
        """Return rank 0's message on every rank."""
        return message

    @contextmanager
    def data_parallel(self, net: nn.Module) -> Iterator[nn.Module]:
        """Wrap the net so that a backward pass leaves the mean of all ranks' gradients."""
        yield net

    def shard(self, count: int) -> tuple[slice, float]:
        """Return this rank's rows of a batch, and the weight of their mean loss."""
        return slice(None), 1

    def all_gather(self, own: Tensor, count: int) -> Tensor:
        """Join each rank's shard into all `count` rows of the batch."""
        return own

    def all_reduce(self, value: Tensor) -> Tensor:
        """Sum a value over the ranks."""
        return value


class DistributedContext(SingleProcess):
    """The ranks of the default process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.messages: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.threads = torch.get_num_threads()
        """This rank's share of the CPU while all ranks train."""

    def broadcast(self, message: Any = None) -> Any:
        dist.broadcast_object_list(box := [message], group=self.messages)
        return box[0]

    @contextmanager
    def data_parallel(self, net: nn.Module) -> Iterator[nn.Module]:
        layers = [layer for layer in net.modules() if type(layer) is nn.BatchNorm2d]
        for layer in layers:
            vars(layer)["forward"] = partial(_sync_batch_norm, layer)
        try:
            with cpu_threads(self.threads):
                yield nn.parallel.DistributedDataParallel(net)
        finally:
            for layer in layers:
                del layer.forward

    def shard(self, count: int) -> tuple[slice, float]:
        if count < self.size:
            raise InputError(f"A batch of {count} images cannot feed {self.size} ranks.")
        start, end = (count * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start, end), (end - start) * self.size / count

    def all_gather(self, own: Tensor, count: int) -> Tensor:
        whole = own.new_zeros(count, *own.shape[1:])
        whole[self.shard(count)[0]] = own
        return self.all_reduce(whole)

    def all_reduce(self, value: Tensor) -> Tensor:
        return _Sum.apply(value.detach())


class _Sum(torch.autograd.Function):
    """A differentiable sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _Sum.apply(upstream)


def _sync_batch_norm(layer: Any, maps: Tensor) -> Tensor:
    """Normalise by the statistics of all ranks' shards, as SyncBatchNorm does on GPUs only."""
    if not layer.training:
        return nn.BatchNorm2d.forward(layer, maps)
    values, axes = at_least_fp32(maps), (0, 2, 3)
    count = values.new_full([values.shape[1]], values[:, 0].numel())
    total, squares, count = _Sum.apply(
        torch.stack([values.sum(axes), values.square().sum(axes), count])
    )
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    with torch.no_grad():
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    gain = layer.weight * (variance + layer.eps).rsqrt()
    offset = layer.bias - mean * gain
    return torch.addcmul(offset[:, None, None], values, gain[:, None, None]).to(maps.dtype)

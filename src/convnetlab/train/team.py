"""Who shares a training step: this process alone, or all the ranks that torchrun started.

Every rank draws the same whole batch and takes its own part, and batch normalisation counts all
parts. So a team computes what one process would.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from convnetlab.classifier import Classifier
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.device import at_least_fp32, cpu_threads
from convnetlab.errors import InputError
from convnetlab.freezing import copy_of
from convnetlab.recipe import Training


class Group(NamedTuple):
    process_group: Any
    threads: int
    """This rank's share of the CPU while all ranks train."""


GROUP: list[Group] = []
"""Holds the process group while `ranks` has one. A group of the user's own is left alone."""


class Assignment(NamedTuple):
    model: Classifier
    training: Training
    data: Splits
    conditions: Conditions
    use_val: bool


class Solo:
    size = 1

    def summon(self, assignment: Assignment, checkpoint: Path | None) -> None:
        """Have the other ranks start the same training."""

    @contextmanager
    def sharing(self, net: nn.Module) -> Iterator[nn.Module]:
        """The net, such that a backward pass leaves the mean of all ranks' gradients."""
        yield net

    def part_of(self, count: int) -> tuple[slice, float]:
        """This rank's rows of a batch, and the weight of their mean loss."""
        return slice(None), 1

    def joined(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows of a batch, from each rank's own."""
        return own

    def total(self, value: Tensor) -> Tensor:
        return value

    def agreed(self, opinion: bool) -> bool:
        return opinion


class Team(Solo):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def summon(self, assignment: Assignment, checkpoint: Path | None) -> None:
        if self.rank == 0:
            saved = (
                checkpoint and checkpoint.exists() and (checkpoint.name, checkpoint.read_bytes())
            )
            broadcast((assignment._replace(model=copy_of(assignment.model).cpu()), saved))

    @contextmanager
    def sharing(self, net: nn.Module) -> Iterator[nn.Module]:
        layers = [layer for layer in net.modules() if type(layer) is nn.BatchNorm2d]
        for layer in layers:
            vars(layer)["forward"] = partial(_normalise_together, layer)
        try:
            with cpu_threads(GROUP[0].threads):
                yield nn.parallel.DistributedDataParallel(net)
        finally:
            for layer in layers:
                del layer.forward

    def part_of(self, count: int) -> tuple[slice, float]:
        if count < self.size:
            raise InputError(f"A batch of {count} images cannot feed {self.size} ranks.")
        start, end = (count * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start, end), (end - start) * self.size / count

    def joined(self, own: Tensor, count: int) -> Tensor:
        whole = own.new_zeros(count, *own.shape[1:])
        whole[self.part_of(count)[0]] = own
        return self.total(whole)

    def total(self, value: Tensor) -> Tensor:
        return _Sum.apply(value.detach())

    def agreed(self, opinion: bool) -> bool:
        return broadcast(opinion)


def current_team() -> Solo:
    return Team() if GROUP else Solo()


def broadcast(message: Any) -> Any:
    """Rank 0's."""
    dist.broadcast_object_list(box := [message], group=GROUP[0].process_group)
    return box[0]


class _Sum(torch.autograd.Function):
    """Over the ranks."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _Sum.apply(upstream)


def _normalise_together(layer: Any, maps: Tensor) -> Tensor:
    """PyTorch's SyncBatchNorm does this for GPUs only."""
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

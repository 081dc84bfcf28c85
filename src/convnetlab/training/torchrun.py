"""Roles under torchrun: rank 0 reads, decides and writes, and the others only help it train."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import torch
import torch.distributed as dist

from convnetlab.training.context import RunContext
from convnetlab.training.distributed import DistributedContext, SingleProcess
from convnetlab.training.loop import TrainingJob, train
from convnetlab.utils.device import Hardware, cpu_threads
from convnetlab.utils.errors import ConvnetlabError, InputError
from convnetlab.utils.terminal import quiet


def is_other_rank() -> bool:
    """Say whether torchrun started this process as any rank but the first."""
    return _is_under_torchrun() and os.environ["RANK"] != "0"


def join_ranks(context: RunContext, device: str, job: str) -> RunContext:
    """Add torchrun's ranks and this rank's device to a context. All must bring the same `job`.

    Without torchrun, or if the program has a process group of its own, nothing changes.
    """
    has_own_group = dist.is_initialized() and not _connect.cache_info().currsize
    if not _is_under_torchrun() or has_own_group:
        return context
    if context.deadline.is_set:
        raise InputError("--budget cannot be kept under torchrun. Set --epochs instead.")
    if device == "mps":
        raise InputError("Ranks cannot share MPS. Run without torchrun, or give --device cpu.")
    is_cuda = context.hardware.device.type == "cuda"
    # Of the others only the CPU will do, since gloo cannot exchange tensors on MPS.
    hardware = Hardware.choose(f"cuda:{os.environ['LOCAL_RANK']}" if is_cuda else "cpu")
    if is_cuda:
        torch.cuda.set_device(hardware.device)
    ranks = _connect("nccl" if is_cuda else "gloo")
    jobs = [job] * ranks.size
    dist.all_gather_object(jobs, job, group=ranks.messages)
    if len(set(jobs)) > 1:
        raise InputError("Under torchrun the ranks share one fit, so give all the same arguments.")
    return replace(context, hardware=hardware, ranks=ranks)


@contextmanager
def as_leader(ranks: SingleProcess) -> Iterator[None]:
    """Give rank 0 the waiting ranks' cores, and broadcast to them an error that ends its work."""
    threads = _threads_while_alone() if ranks.size > 1 else torch.get_num_threads()
    try:
        with cpu_threads(threads):
            yield
    except ConvnetlabError as error:  # after any other error, torchrun ends the ranks
        ranks.broadcast(error)
        raise


def follow(context: RunContext) -> Any:
    """Join in each training that rank 0 starts, and return the result that it broadcasts last."""
    while isinstance(message := context.ranks.broadcast(), TrainingJob):
        # Rank 0 meets the same errors, and decides what follows from them.
        with tempfile.TemporaryDirectory() as folder, quiet(), suppress(ConvnetlabError):
            for name, content in message.checkpoint.items():
                Path(folder, name).write_bytes(content)
            own = replace(context, progress=None, checkpoints=Path(folder))
            train(message.model, message.training, message.data, own, use_val=message.use_val)
    if isinstance(message, ConvnetlabError):
        raise message
    return message


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1"


@cache
def _connect(backend: str) -> DistributedContext:
    """Start the process group, once: torchrun's store does not serve a second one reliably."""
    dist.init_process_group(backend)
    atexit.register(dist.destroy_process_group)
    return DistributedContext()


def _threads_while_alone() -> int:
    """Count the threads that rank 0 may use while the other ranks wait."""
    each = torch.get_num_threads()
    together = each * int(os.environ["LOCAL_WORLD_SIZE"])
    # One thread a rank is torchrun's default, and says nothing of how many cores there are.
    return together if each > 1 else max(together, joblib.cpu_count(only_physical_cores=True))

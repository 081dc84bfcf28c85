"""Under torchrun, rank 0 reads, decides and writes. The others only join in its training."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import joblib
import torch
import torch.distributed as dist

from convnetlab import progress
from convnetlab.device import Hardware, cpu_threads
from convnetlab.errors import ConvnetlabError, InputError
from convnetlab.train.loop import train
from convnetlab.train.team import GROUP, Group, broadcast

_PATIENCE = timedelta(days=1)  # rank 0 may be reading images or computing features for long


@contextmanager
def data_parallel(device: str) -> Iterator[Hardware | None]:
    """Yields the hardware in the process that leads, and None in a helper once its work is done."""
    hardware = Hardware.choose(device)
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield hardware
        return
    if device == "mps":
        raise InputError("Ranks cannot share MPS. Run without torchrun, or give --device cpu.")
    if hardware.device.type == "mps":  # gloo cannot exchange its tensors
        hardware = Hardware.choose("cpu")
    if is_cuda := hardware.device.type == "cuda":
        hardware = Hardware.choose(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(hardware.device)
    dist.init_process_group("nccl" if is_cuda else "gloo")
    GROUP.append(Group(dist.new_group(backend="gloo", timeout=_PATIENCE), torch.get_num_threads()))
    if dist.get_rank() == 0:
        with cpu_threads(_threads_while_alone()):
            yield hardware  # after an error, torchrun ends the helpers
        broadcast(None)
    else:
        _help(hardware)
        yield None
    GROUP.clear()
    dist.destroy_process_group()


def _threads_while_alone() -> int:
    """Count the threads that rank 0 may use while the other ranks wait."""
    each = torch.get_num_threads()
    together = each * int(os.environ["LOCAL_WORLD_SIZE"])
    # One thread a rank is torchrun's default, and says nothing of how many cores there are.
    return together if each > 1 else max(together, joblib.cpu_count(only_physical_cores=True))


def _help(hardware: Hardware) -> None:
    while message := broadcast(None):
        (model, training, data, conditions, use_val), saved = message
        with tempfile.TemporaryDirectory() as folder, progress.quiet(), suppress(ConvnetlabError):
            if saved:
                Path(folder, saved[0]).write_bytes(saved[1])
            own = replace(conditions, hardware=hardware, checkpoints=Path(folder))
            train(model, training, data, own, use_val=use_val)

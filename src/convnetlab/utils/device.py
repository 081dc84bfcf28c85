"""The choice of device and precision, and helpers for memory, threads and CUDA streams."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from convnetlab.utils.errors import InputError, unknown

PRECISIONS = ("auto", "fp32")
# Before it, MPS gets the gradients of channels-last batch normalisation wrong, and has none for an
# antialiased resize.
_FIRST_TORCH_FOR_MPS = "2.14"

Number = float | torch.Tensor
"""A number that changes from step to step. A recorded CUDA graph reads it from a tensor."""


@dataclass(frozen=True)
class Hardware:
    """A device, and whether to compute on it in bf16."""

    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, name: str = "auto") -> "Hardware":
        """Choose the named device, or for `auto` the best one present that gives right results."""
        present = _present_devices()
        if name != "auto" and name not in present:
            raise InputError(f"There is no device '{name}' here. Choose from {', '.join(present)}.")
        if name == "auto":
            name = next(
                d for d in present if d != "mps" or torch.__version__ >= _FIRST_TORCH_FOR_MPS
            )
        return cls.on(torch.device(name))

    @classmethod
    def on(cls, device: torch.device) -> "Hardware":
        """Choose the precision for a device."""
        precision = os.environ.get("CONVNETLAB_PRECISION", "auto")
        if precision not in PRECISIONS:
            raise unknown("CONVNETLAB_PRECISION", precision, PRECISIONS)
        return cls(device, bf16=precision == "auto" and _has_bf16(device))

    def __str__(self) -> str:
        return f"{self.device} in {'bf16' if self.bf16 else 'fp32'}"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return free_host_bytes()

    def batch_size(self, size: tuple[int, int]) -> int:
        """Choose a power of two for passes that do not train. A CPU is fastest with small ones."""
        most, pixels = (256, 2**19) if self.device.type == "cpu" else (4096, 2**22)
        fitting = max(1, pixels // (size[0] * size[1]))
        return min(most, 1 << fitting.bit_length() - 1)

    def hold(self, images: torch.Tensor) -> torch.Tensor:
        """Move a whole data set to the device if that leaves room to train."""
        return images.to(self.device) if images.nbytes < self.free_bytes() // 3 else images


def free_host_bytes() -> int:
    """Return the free memory, capped by the container's limit if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        held = psutil.Process().memory_info()
        free = min(free, limit - (held.rss - held.shared))
    return free


def full_precision(tensor: torch.Tensor) -> torch.autocast:
    """Suspend mixed precision on the tensor's device."""
    return torch.autocast(tensor.device.type, enabled=False)


def at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def repeatable() -> Iterator[None]:
    """Make cuDNN deterministic and turn off its TF32 inside a `with` block."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    # Of PyTorch's two switches for TF32, only the new one can always be read, and only setting
    # the old one leaves `cudnn.flags` working in a user's module.
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = *before, "tf32" in precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Compute and decode with this many threads inside a `with` block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def side_stream() -> Iterator[torch.cuda.Stream]:
    """Switch to a new CUDA stream that first waits for the current one."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield stream


def run_on_streams(tasks: Iterable[Callable[[], None]], device: torch.device) -> None:
    """Run small tasks: on parallel streams while a CUDA graph is captured, or else in turn."""
    is_recorded = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    streams = []
    for task in tasks:
        with side_stream() if is_recorded else nullcontext() as stream:
            task()
        streams += [stream] if stream else []
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)


def _present_devices() -> list[str]:
    """List the available devices, best first."""
    if torch.cuda.is_available():
        return ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    return ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]


def _has_bf16(device: torch.device) -> bool:
    """Test for native bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
    )

"""Safetensors files with a checksum, so that damage is noticed."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

UNREADABLE = (OSError, ValueError, SafetensorError)
"""What reading a missing or damaged file raises."""


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    text: str
    checksum: str


def tensor_bytes(tensors: Mapping[str, Tensor], text: str = "") -> bytes:
    """Serialise tensors and text with their checksum.

    Each tensor is copied, since safetensors takes neither shared nor channels-last memory.
    """
    plain = torch.contiguous_format
    copies = {name: t.to("cpu", memory_format=plain, copy=True) for name, t in tensors.items()}
    return safetensors.torch.save(copies, {"about": f"{checksum(copies, text)} {text}"})


def read_tensors(path: Path) -> TensorFile:
    """Read what `tensor_bytes` made. Raise `ValueError` if the checksum is wrong."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        stated, _, text = (file.metadata() or {}).get("about", "").partition(" ")
    if stated != checksum(tensors, text):
        raise ValueError("its checksum is wrong")
    return TensorFile(tensors, text, stated)


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Compute a CRC-32 of the text and of the tensors' names, shapes and bytes."""
    total = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), total)
        if tensor.numel():
            content = tensor.cpu().flatten().contiguous().view(torch.uint8)
            total = zlib.crc32(content.numpy().data, total)
    return f"{total:08x}"

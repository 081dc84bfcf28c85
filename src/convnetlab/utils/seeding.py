"""Independent random streams, all derived from one seed.

Each consumer has a stream of its own, so switching a regulariser on changes neither the initial
weights nor the order of the examples.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GLOBAL_GENERATORS = threading.RLock()  # runs in threads must take turns with them


def derive(seed: int, purpose: str) -> int:
    """Derive a 63-bit seed for one purpose."""
    digest = hashlib.sha256(f"{seed}/{purpose}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def stream(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    """Make the generator for one purpose."""
    return torch.Generator(device).manual_seed(derive(seed, purpose))


@contextmanager
def global_stream(
    seed: int, purpose: str, device: torch.device | None = None
) -> Iterator[list[torch.Generator]]:
    """Seed PyTorch's global generators, for code that takes no other, and restore them after."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        index = torch.empty(0, device=device).get_device()  # which also starts CUDA
        generators.append(torch.cuda.default_generators[index])
    elif device is not None and device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())
    with _GLOBAL_GENERATORS:
        before = [(generator, generator.get_state()) for generator in generators]
        try:
            yield [generator.manual_seed(derive(seed, purpose)) for generator in generators]
        finally:
            for generator, state in before:
                generator.set_state(state)

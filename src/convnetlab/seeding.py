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
    digest = hashlib.sha256(f"{seed}/{purpose}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def stream(seed: int, purpose: str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, purpose))


@contextmanager
def global_stream(seed: int, purpose: str, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's global generators, for code that takes no other, and restore them after."""
    accelerators = [device] if device is not None and device.type != "cpu" else []
    kind = accelerators[0].type if accelerators else "cpu"
    with _GLOBAL_GENERATORS, torch.random.fork_rng(accelerators, device_type=kind):
        torch.default_generator.manual_seed(derive(seed, purpose))
        for accelerator in accelerators:
            state = stream(seed, purpose, accelerator).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield

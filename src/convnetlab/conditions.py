"""What a run depends on beside its recipe and its data."""

from dataclasses import dataclass
from pathlib import Path

from convnetlab.device import Hardware
from convnetlab.nets.custom import UsersModel


@dataclass(frozen=True)
class Conditions:
    seed: int
    hardware: Hardware
    module: UsersModel | None = None
    checkpoints: Path | None = None
    """A folder in which training leaves its state, and looks for it."""

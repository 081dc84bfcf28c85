"""Checkpoints, from which training resumes as if it had never stopped."""

import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from convnetlab.training.monitor import Monitor
from convnetlab.utils.files import write_files
from convnetlab.utils.tensor_files import UNREADABLE, read_tensors, tensor_bytes

logger = logging.getLogger(__name__)

SECONDS_BETWEEN = 3
TIMES_THE_COST = 50  # so that saving takes at most a fiftieth of the time


@dataclass
class Checkpoint:
    """The state of a training run, and its file. Without a `path`, nothing is saved."""

    path: Path | None
    net: nn.Module
    optimiser: torch.optim.Optimizer
    extra_state: dict[str, Tensor]
    """Any other tensors that the run changes in place."""
    monitor: Monitor
    generators: list[torch.Generator]

    def __post_init__(self) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN

    def save_if_due(self, step: int) -> None:
        """Save if enough time has passed since the last save."""
        if (started := time.monotonic()) >= self._due:
            self.save(step)
            ended = time.monotonic()
            self._due = ended + max(SECONDS_BETWEEN, TIMES_THE_COST * (ended - started))

    def save(self, step: int) -> None:
        if self.path:
            parts = {
                "net": self.net.state_dict(),
                "memory": self.extra_state,
                "kept": self.monitor.kept_weights,
                "generators": {str(n): g.get_state() for n, g in enumerate(self.generators)},
                **{
                    f"optimiser {n}": own for n, own in self.optimiser.state_dict()["state"].items()
                },
            }
            tensors = {f"{part}/{k}": v for part, own in parts.items() for k, v in own.items()}
            metadata = json.dumps({"step": step, "history": self.monitor.history})
            write_files({self.path: tensor_bytes(tensors, metadata)})

    def restore(self) -> int:
        """Load the checkpoint and return the step to resume from: 0 without a readable file."""
        if not self.path:
            return 0
        try:
            tensors, text, _ = read_tensors(self.path)
        except UNREADABLE:
            return 0
        metadata, parts = json.loads(text), dict[str, dict[str, Tensor]]()
        for key, value in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = value
        self._load(parts)
        self.monitor.history[:] = metadata["history"]
        logger.info(f"Going on from the checkpoint at step {metadata['step']:,}.")
        return metadata["step"]

    def _load(self, parts: dict[str, dict[str, Tensor]]) -> None:
        self.net.load_state_dict(parts["net"])
        for name, tensor in self.extra_state.items():
            tensor.copy_(parts["memory"][name])
        self.monitor.kept_weights = parts.get("kept", {})
        for number, generator in enumerate(self.generators):
            generator.set_state(parts["generators"][str(number)])
        parameters = [p for group in self.optimiser.param_groups for p in group["params"]]
        state = {
            number: {name: _laid_out_like(parameter, value) for name, value in own.items()}
            for number, parameter in enumerate(parameters)
            if (own := parts.get(f"optimiser {number}"))
        }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Restore the channels-last layout, which the file loses and fused optimisers rely on."""
    return torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value

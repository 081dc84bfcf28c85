"""What a fit depends on beside its recipe and its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.custom import CustomModel
from convnetlab.training.distributed import SingleProcess
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.deadline import NO_DEADLINE, Deadline
from convnetlab.utils.device import Hardware
from convnetlab.utils.progress import ProgressCallback


class SourceModel(NamedTuple):
    """The model of an earlier run, which a recipe names as its backbone."""

    spec: ModelSpec
    model: Classifier


@dataclass(frozen=True)
class RunContext:
    """The seed, hardware, deadline and other surroundings of a fit."""

    seed: int
    hardware: Hardware
    deadline: Deadline = NO_DEADLINE
    progress: ProgressCallback = None
    module: CustomModel | None = None
    """The user's own, for a recipe whose model is `custom`."""
    sources: Mapping[str, SourceModel] = field(default_factory=dict)
    """By folder. `runs.provenance.with_sources` fills it."""
    checkpoints: Path | None = None
    """A folder in which training leaves its state, and looks for it."""
    curve_points: int = 12
    """About how often a run measures its learning curves. That changes no weight."""
    ranks: SingleProcess = field(default_factory=SingleProcess)
    """The processes that share each training step."""

    def within(self, seconds: float) -> "RunContext":
        """Return this context with a deadline at most `seconds` from now."""
        return replace(self, deadline=self.deadline.within(seconds))

"""run.json: a run's model, figures and data, as text."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator
from torch import Tensor

from convnetlab.data.image_set import SPLITS, Splits
from convnetlab.runs.findings import Findings
from convnetlab.runs.folder import RECORD, locate
from convnetlab.tasks.base import Metrics
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.errors import InputError
from convnetlab.utils.settings import Part, Settings
from convnetlab.utils.tensor_files import UNREADABLE

FORMAT_VERSION = 2

_METRICS = {"accuracy", "interval", "count", "leaks"}
_COSTS = {"passes", "training_seconds", "parameters", "neurons", "multiply_adds"}


class DataRecord(Settings):
    """The part of run.json that describes the data and its split."""

    name: str
    counts: dict[str, int]
    """The number of images in each split."""
    train_class_counts: list[int]
    """Of the images that the model learned from."""
    split: dict[str, tuple[str, ...]]
    """The names of the images in each split."""
    grouping: str = ""
    """Which groups the images came in, in words."""

    @classmethod
    def of(cls, data: Splits, class_counts: Tensor) -> Self:
        return cls(
            name=data.name,
            counts={split: len(images) for split, images in data.items()},
            train_class_counts=class_counts.tolist(),
            split={split: images.names for split, images in data.items()},
            grouping=data.grouping,
        )


class Attempt(Settings):
    """A candidate that the search tried. One that dropped out has no figures."""

    name: str
    outcome: str
    accuracy: float | None = None
    """On its held-out images, with rare classes weighted as the recipe's `balance` says."""
    loss: float | None = None
    count: int | None = None
    seconds: float | None = None


class Record(ModelSpec):
    """The content of run.json."""

    format_version: int = FORMAT_VERSION
    seed: int | None
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    """The choices that were made for the user, each with its reason."""
    tried: tuple[Attempt, ...] = ()
    metrics: Metrics
    cost: dict[str, Any]
    history: list[dict[str, float]]
    findings: Findings
    data: DataRecord
    checksums: dict[str, str] = Field(default_factory=dict)
    """Of the tensor files, which ties them to this record."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Refuse a record that lacks what pages rely on, as one edited by hand may."""
        data, by_class = self.data, self.metrics.get("by_class", self.classes)
        is_consistent = (
            self.metrics.keys() >= _METRICS | self.build_task().own_metrics
            and self.cost.keys() >= _COSTS
            and data.counts == {split: len(data.split.get(split, ())) for split in SPLITS}
            and len(self.classes) == len(by_class) == len(data.train_class_counts)
            and len({frozenset(row) for row in self.history}) <= 1
            and all(row.keys() & {"epoch", "images"} for row in self.history)
            and (self.recipe or self.members)
        )
        if not is_consistent:
            raise ValueError("its parts do not agree")
        return self

    def spec(self) -> ModelSpec:
        """Return only the fields that describe the model."""
        return ModelSpec(**{name: getattr(self, name) for name in ModelSpec.model_fields})


def check_holds(folder: Path, record: Record) -> None:
    """Raise if the folder no longer holds the run of this record."""
    stored = locate(folder, RECORD)
    if not stored.exists() or read_versioned(stored, Record).checksums != record.checksums:
        raise InputError(
            f"{folder} no longer holds this run. Save it anew with run.save(folder) or, to use "
            "the run that is there now, give the folder."
        )


def read_versioned(path: Path, kind: type[Part]) -> Part:
    """Read and validate a JSON file. Raise if its format version is newer than this library's."""
    with reading_stored(path):
        content = json.loads(path.read_text("utf-8-sig"))
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path.parent} was made by a newer convnetlab. Upgrade to open it.")
        return kind.model_validate(content)


def library_versions() -> dict[str, str]:
    """Return the versions of Python and the main packages."""
    found = {name: version(name) for name in ("convnetlab", "torch", "timm")}
    return found | {"python": platform.python_version()}


@contextmanager
def reading_stored(path: Path) -> Iterator[Path]:
    """Turn any failure to read a stored file into an error that names it."""
    try:
        yield path
    except InputError:
        raise
    except (*UNREADABLE, LookupError, TypeError, RuntimeError) as error:
        detail = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = (
            f"{detail['loc']}: {detail['msg']}" if detail else " ".join(str(error).split())[:200]
        )
        raise InputError(f"{path} is missing or damaged ({cause}). Copy it again.") from error

"""A run, and the folder that stores it. Nothing in the folder is ever executed or unpickled."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator
from torch import Tensor

from convnetlab.blueprint import Blueprint
from convnetlab.caveats import headline
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import SPLITS
from convnetlab.destination import (
    EVIDENCE,
    INSPECTION,
    RECIPE,
    RECORD,
    WEIGHTS,
    deposit,
    is_unfinished,
    locate,
)
from convnetlab.errors import InputError
from convnetlab.evidence import Evidence, Inspection, name_ids
from convnetlab.files import StrPath, as_path
from convnetlab.findings import Findings
from convnetlab.metrics import Metrics, accuracy_of
from convnetlab.nets.custom import UsersModel
from convnetlab.notebook import Displayable
from convnetlab.recipe import Part, Recipe
from convnetlab.settings import Settings
from convnetlab.tensorfiles import UNREADABLE, checksum, read_tensors, tensor_bytes

FORMAT_VERSION = 2

_METRICS = {"accuracy", "interval", "count", "balanced_accuracy", "majority_baseline", "leaks"}
_COSTS = {"passes", "training_seconds", "parameters", "neurons", "multiply_adds"}


class DataRecord(Settings):
    name: str
    counts: dict[str, int]
    """The number of images in each split."""
    train_class_counts: list[int]
    """Of the images that the model learned from."""
    split: dict[str, tuple[str, ...]]
    """The names of the images in each split."""
    grouping: str = ""
    """Which groups the images came in, in words."""


class Attempt(Settings):
    """A candidate that `auto` tried. One that dropped out has no figures."""

    name: str
    outcome: str
    accuracy: float | None = None
    """On its held-out images, with rare classes weighted as the recipe's `balance` says."""
    loss: float | None = None
    count: int | None = None
    seconds: float | None = None


class Record(Blueprint):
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
    def _check_agreement(self) -> Self:
        """What pages rely on. A record that was edited by hand may lack it."""
        data, by_class = self.data, self.metrics.get("by_class", ())
        is_whole = (
            self.metrics.keys() >= _METRICS
            and self.cost.keys() >= _COSTS
            and data.counts == {split: len(data.split.get(split, ())) for split in SPLITS}
            and len(self.classes) == len(by_class) == len(data.train_class_counts)
            and len({frozenset(row) for row in self.history}) <= 1
            and all(row.keys() & {"epoch", "images"} for row in self.history)
            and (self.recipe or self.members)
        )
        if not is_whole:
            raise ValueError("its parts do not agree")
        return self

    def blueprint(self) -> Blueprint:
        return Blueprint(**{name: getattr(self, name) for name in Blueprint.model_fields})


@dataclass(eq=False, repr=False)
class Results(Displayable):
    """A run without its model."""

    record: Record
    evidence: Evidence
    inspection: Inspection | None = field(default=None, kw_only=True)

    @property
    def metrics(self) -> Metrics:
        """The scores on the test set."""
        return self.record.metrics

    @property
    def held_out(self) -> Metrics | None:
        """The accuracy in validation or cross-validation, if any image could be held out."""
        evidence = self.evidence
        right = evidence.held_out_probabilities.argmax(1) == evidence.held_out_labels
        return accuracy_of(right, evidence.held_out_groups) if len(right) else None

    @property
    def history(self) -> list[dict[str, float]]:
        return self.record.history

    @property
    def recipe(self) -> Recipe | None:
        """None for an ensemble."""
        return Recipe.restore(self.record.recipe) if self.record.recipe else None

    def knows_images_by_name(self) -> bool:
        """Whether it stems from format version 1, which had names and pixels' hashes but no ids."""
        return self.evidence.test_ids[:1].equal(name_ids(self.record.data.split["test"][:1]))

    def recipe_text(self) -> str:
        """TOML that makes this model again. An ensemble of separate runs has none."""
        record = self.record
        if record.seed is None:
            return ""
        return tomli_w.dumps(record.recipe or {"members": [m.recipe for m in record.members]})

    @property
    def model_name(self) -> str:
        recipe = self.record.recipe
        return recipe["model"] if recipe else f"ensemble of {len(self.record.members)}"

    def __repr__(self) -> str:
        first = headline(self.metrics)
        accuracy, (low, high) = first["accuracy"], first["interval"]
        what = f"{self.model_name} on {self.record.data.name}"
        return (
            f"{type(self).__name__}({what}: {accuracy:.1%}, 95% interval {low:.1%} to {high:.1%})"
        )


@dataclass(eq=False, repr=False)
class Run(Results):
    model: Classifier
    path: Path | None = None
    """Where it is stored, if anywhere."""

    def __post_init__(self) -> None:
        self.model.seen = self.evidence.seen()

    def save(self, folder: StrPath, *, overwrite: bool = False) -> Path:
        deposit(as_path(folder), self.files(), overwrite=overwrite)
        self.path = as_path(folder)
        return self.path

    def check_stored(self) -> None:
        """Refuse to use its folder if another run has taken its place there."""
        if self.path:
            check_holds(self.path, self.record)

    def files(self) -> dict[str, str | bytes]:
        parts = {WEIGHTS: self.model.state_dict(), EVIDENCE: vars(self.evidence)}
        checksums = {name: checksum(tensors) for name, tensors in parts.items()}
        # Whichever version it was read from, it is written in the current one.
        stored = {"checksums": checksums, "format_version": FORMAT_VERSION}
        self.record = self.record.model_copy(update=stored)
        return {
            RECORD: self.record.model_dump_json(indent=1),
            **{name: tensor_bytes(tensors) for name, tensors in parts.items()},
            RECIPE: self.recipe_text(),
            INSPECTION: tensor_bytes(vars(self.inspection)) if self.inspection else b"",
        }


def open_results(folder: StrPath) -> Results:
    folder = as_path(folder)
    if not locate(folder, RECORD).is_file():
        if is_unfinished(folder):
            raise InputError(
                f"{folder} is not finished. The `fit` that began it will go on with it."
            )
        problem = f"{folder} has no {RECORD}" if folder.exists() else f"There is no folder {folder}"
        raise InputError(f"{problem}. Give a folder that `convnetlab fit` made.")
    record = read_versioned(locate(folder, RECORD), Record)
    if record.format_version == 1:
        record = _with_splits_of_suspects(record)
    with _reading(locate(folder, EVIDENCE)) as path:
        tensors, is_first = _tensors_in(path, record), record.format_version == 1
        names = record.data.split
        evidence = Evidence.from_version_1(tensors, names) if is_first else Evidence(**tensors)
        results = Results(record, evidence)
    with suppress(*UNREADABLE, TypeError):  # it is then made again
        results.inspection = Inspection(**read_tensors(locate(folder, INSPECTION)).tensors)
    return results


def open_run(folder: StrPath, model: UsersModel | None = None) -> Run:
    """A stored run. `model` is your own module, if the run was made with one."""
    results = open_results(folder)
    try:
        classifier = results.record.rebuild(model)
    except InputError as error:
        raise InputError(f"Cannot open {folder}: {error}") from None
    with _reading(locate(as_path(folder), WEIGHTS)) as path:
        weights = _tensors_in(path, results.record)
        shapes = {name: value.shape for name, value in classifier.state_dict().items()}
        if model and shapes != {name: value.shape for name, value in weights.items()}:
            raise InputError(f"The module's weights are not of the shapes that {folder} holds.")
        classifier.load_state_dict(weights)
    return Run(
        results.record,
        results.evidence,
        classifier.eval(),
        as_path(folder),
        inspection=results.inspection,
    )


def check_holds(folder: Path, record: Record) -> None:
    """Refuse a folder in which the run of this record has been replaced."""
    stored = locate(folder, RECORD)
    if not stored.exists() or read_versioned(stored, Record).checksums != record.checksums:
        raise InputError(
            f"{folder} no longer holds this run. Save it anew with run.save(folder) or, to use "
            "the run that is there now, give the folder."
        )


def read_versioned(path: Path, kind: type[Part]) -> Part:
    with _reading(path):
        content = json.loads(path.read_text("utf-8-sig"))
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path.parent} was made by a newer convnetlab. Upgrade to open it.")
        return kind.model_validate(content)


def library_versions() -> dict[str, str]:
    found = {name: version(name) for name in ("convnetlab", "torch", "timm")}
    return found | {"python": platform.python_version()}


def _with_splits_of_suspects(record: Record) -> Record:
    splits = {name: split for split, names in record.data.split.items() for name in names}
    suspects = tuple(
        suspect.model_copy(update={"split": splits.get(suspect.path, "train")})
        for suspect in record.findings.suspect_labels
    )
    findings = record.findings.model_copy(update={"suspect_labels": suspects})
    return record.model_copy(update={"findings": findings})


def _tensors_in(path: Path, record: Record) -> dict[str, Tensor]:
    file = read_tensors(path)
    if file.checksum != record.checksums[path.name]:
        raise ValueError(f"it does not belong to this {RECORD}")
    return file.tensors


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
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

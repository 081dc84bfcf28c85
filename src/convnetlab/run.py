"""A run, and the folder that stores it. Nothing in the folder is ever executed or unpickled."""

import json
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from convnetlab.blueprint import Blueprint
from convnetlab.classifier import Classifier
from convnetlab.errors import InputError
from convnetlab.files import StrPath, as_path, check_writable, holds_files, write_files
from convnetlab.metrics import Metrics
from convnetlab.nets.custom import UsersModel
from convnetlab.recipe import Part, Recipe
from convnetlab.settings import Settings

FORMAT_VERSION = 1

RECORD, WEIGHTS, EVIDENCE = "run.json", "model.safetensors", "evidence.safetensors"
RECIPE, INSPECTION, REPORT = "recipe.toml", "inspection.safetensors", "report.html"


class DataRecord(Settings):
    name: str
    counts: dict[str, int]
    """The number of images in each split."""
    train_class_counts: list[int]
    skipped: dict[str, str]
    split: dict[str, tuple[str, ...]]
    """The names of the images in each split."""


class Record(Blueprint):
    """The content of run.json."""

    format_version: int = FORMAT_VERSION
    seed: int | None
    versions: dict[str, str]
    notes: tuple[str, ...] = ()
    """The choices that were made for the user, each with its reason."""
    metrics: Metrics
    cost: dict[str, Any]
    history: list[dict[str, float]]
    data: DataRecord

    def blueprint(self) -> Blueprint:
        return Blueprint(**{name: getattr(self, name) for name in Blueprint.model_fields})


@dataclass(frozen=True, eq=False)
class Evidence:
    """What reports and ensembles need of the data, so that they can do without it."""

    val_probabilities: Tensor
    val_labels: Tensor
    val_fingerprints: Tensor
    test_probabilities: Tensor
    test_labels: Tensor
    test_fingerprints: Tensor
    train_fingerprints: Tensor
    pictured_rows: Tensor
    """The test images that `pictures` shows: the most confident mistakes."""
    pictures: Tensor
    sample_rows: Tensor
    """The test images that `samples` holds at full size: a random few, to attack and explain."""
    samples: Tensor
    mistake_rows: Tensor
    """The same for the worst mistakes."""
    mistakes: Tensor

    def seen(self) -> Tensor:
        """The fingerprints of the images that helped to make the model."""
        return torch.cat([self.train_fingerprints, self.val_fingerprints])

    def leaked(self) -> Tensor:
        """Which test images are copies of those."""
        return torch.isin(self.test_fingerprints, self.seen())


@dataclass(frozen=True, eq=False)
class Inspection:
    """Saliency maps and attacks on a run's sample. It can be made again from the run."""

    full: Tensor
    levels: Tensor
    """Budgets, in levels of 255."""
    standing: Tensor
    """(levels, images): which are still classified rightly."""
    explained: Tensor
    explained_rows: Tensor
    maps: Tensor
    original: Tensor
    """One image that was fooled, or none."""
    adversarial: Tensor
    probabilities: Tensor
    """For it, before and after."""


@dataclass(eq=False, repr=False)
class Results:
    """A run without its model."""

    record: Record
    evidence: Evidence
    inspection: Inspection | None = field(default=None, kw_only=True)

    @property
    def metrics(self) -> Metrics:
        """The scores on the test set."""
        return self.record.metrics

    @property
    def history(self) -> list[dict[str, float]]:
        return self.record.history

    @property
    def recipe(self) -> Recipe | None:
        """None for an ensemble."""
        return Recipe.restore(self.record.recipe) if self.record.recipe else None

    @property
    def model_name(self) -> str:
        recipe = self.record.recipe
        return recipe["model"] if recipe else f"ensemble of {len(self.record.members)}"

    def __repr__(self) -> str:
        accuracy, (low, high) = self.metrics["accuracy"], self.metrics["interval"]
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
        folder = as_path(folder)
        check_destination(folder, overwrite=overwrite)
        files: dict[Path, str | bytes] = {
            folder / WEIGHTS: tensor_bytes(self.model.state_dict()),
            folder / EVIDENCE: tensor_bytes(vars(self.evidence)),
            **({folder / RECIPE: self.recipe.toml()} if self.recipe else {}),
            folder / RECORD: self.record.model_dump_json(indent=1),  # last: it marks a whole run
        }
        write_files(files)
        for outdated in {folder / name for name in (RECIPE, INSPECTION, REPORT)} - files.keys():
            outdated.unlink(missing_ok=True)
        self.path = folder
        return folder


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """A run goes into a new or empty folder or, if asked, in the place of another run."""
    check_writable(folder)
    if (folder / RECORD).exists():
        if not overwrite:
            raise InputError(f"{folder} holds a run. Choose another --out, or add --overwrite.")
    elif holds_files(folder):
        raise InputError(f"{folder} holds other files. Give --out a new or empty folder.")


def open_results(folder: StrPath) -> Results:
    folder = as_path(folder)
    if not (folder / RECORD).is_file():
        problem = f"{folder} has no {RECORD}" if folder.exists() else f"There is no folder {folder}"
        raise InputError(f"{problem}. Give a folder that `convnetlab fit` made.")
    record = read_versioned(folder / RECORD, Record)
    with _reading(folder / EVIDENCE) as path:
        results = Results(record, Evidence(**safetensors.torch.load(path.read_bytes())))
    with suppress(OSError, TypeError, SafetensorError):  # it is then made again
        results.inspection = Inspection(
            **safetensors.torch.load((folder / INSPECTION).read_bytes())
        )
    return results


def open_run(folder: StrPath, model: UsersModel | None = None) -> Run:
    """A stored run. `model` is your own module, if the run was made with one."""
    results = open_results(folder)
    classifier = results.record.rebuild(model)
    with _reading(as_path(folder) / WEIGHTS) as path:
        weights = safetensors.torch.load_file(path)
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


def read_versioned(path: Path, kind: type[Part]) -> Part:
    with _reading(path):
        content = json.loads(path.read_text("utf-8-sig"))
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path.parent} was made by a newer convnetlab. Upgrade to open it.")
        return kind.model_validate(content)


def library_versions() -> dict[str, str]:
    found = {name: version(name) for name in ("convnetlab", "torch", "timm")}
    return found | {"python": platform.python_version()}


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Each is copied, since safetensors takes neither shared nor channels-last memory."""
    plain = torch.contiguous_format
    copies = {name: t.to("cpu", memory_format=plain, copy=True) for name, t in tensors.items()}
    return safetensors.torch.save(copies, metadata)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        detail = error.errors()[0] if isinstance(error, ValidationError) else None
        cause = (
            f"{detail['loc']}: {detail['msg']}" if detail else " ".join(str(error).split())[:200]
        )
        raise InputError(f"{path} is missing or damaged ({cause}). Copy it again.") from error

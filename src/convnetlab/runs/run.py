"""A run, and the folder that stores it. Nothing in the folder is ever executed or unpickled."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w
from torch import Tensor

from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.custom import CustomModel
from convnetlab.runs import version_1
from convnetlab.runs.evidence import Evidence
from convnetlab.runs.folder import (
    EVIDENCE,
    INSPECTION,
    RECIPE,
    RECORD,
    WEIGHTS,
    claim_for_run,
    commit,
    is_unfinished,
    locate,
)
from convnetlab.runs.inspection import Inspection
from convnetlab.runs.record import (
    FORMAT_VERSION,
    Record,
    check_holds,
    read_versioned,
    reading_stored,
)
from convnetlab.tasks.base import Metrics
from convnetlab.tasks.caveats import headline
from convnetlab.training.recipe import Recipe
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.tensor_files import UNREADABLE, checksum, read_tensors, tensor_bytes


@dataclass(eq=False, repr=False)
class RunResults(Displayable):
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
        return self.evidence.held_out.accuracy() if len(self.evidence.held_out) else None

    @property
    def history(self) -> list[dict[str, float]]:
        return self.record.history

    @property
    def recipe(self) -> Recipe | None:
        """The model's recipe, or None for an ensemble."""
        return self.record.recipe

    def knows_images_by_name(self) -> bool:
        """Say whether it is from format version 1, which had names and pixel hashes but no ids."""
        return self.evidence.test.ids[:1].equal(
            version_1.name_ids(self.record.data.split["test"][:1])
        )

    def recipe_text(self) -> str:
        """Return TOML that makes this model again, or "" for an ensemble of separate runs."""
        record = self.record
        if record.seed is None:
            return ""
        members = [dict(member.recipe or {}) for member in record.members]
        ensemble = {"weighted": bool(record.member_weights), "members": members}
        return record.recipe.toml() if record.recipe else tomli_w.dumps(ensemble)

    @property
    def model_name(self) -> str:
        recipe = self.record.recipe
        return recipe.model if recipe else f"ensemble of {len(self.record.members)}"

    def __repr__(self) -> str:
        first = headline(self.metrics)
        accuracy, (low, high) = first["accuracy"], first["interval"]
        what = f"{self.model_name} on {self.record.data.name}"
        return (
            f"{type(self).__name__}({what}: {accuracy:.1%}, 95% interval {low:.1%} to {high:.1%})"
        )


@dataclass(eq=False, repr=False)
class Run(RunResults):
    """A fitted model with its test results."""

    model: Classifier
    path: Path | None = None
    """Where it is stored, if anywhere."""

    def __post_init__(self) -> None:
        self.model.seen = self.evidence.seen

    def save(self, folder: StrPath, *, overwrite: bool = False) -> Path:
        """Write the run to a folder, and return the folder's path."""
        with claim_for_run(as_path(folder), overwrite=overwrite):
            commit(as_path(folder), self.files())
        self.path = as_path(folder)
        return self.path

    def check_stored(self) -> None:
        """Raise if another run has replaced this one in its folder."""
        if self.path:
            check_holds(self.path, self.record)

    def files(self) -> dict[str, str | bytes]:
        """Serialise the run to file contents by name, and update the record's checksums."""
        parts = {WEIGHTS: self.model.state_dict(), EVIDENCE: self.evidence.tensors()}
        checksums = {name: checksum(tensors) for name, tensors in parts.items()}
        # Whichever version it was read from, it is written in the current one.
        stored = {"checksums": checksums, "format_version": FORMAT_VERSION}
        self.record = self.record.model_copy(update=stored)
        return {
            RECORD: self.record.model_dump_json(indent=1),
            **{name: tensor_bytes(tensors) for name, tensors in parts.items()},
            RECIPE: self.recipe_text(),
            INSPECTION: self.inspection.to_bytes() if self.inspection else b"",
        }


def open_results(folder: StrPath) -> RunResults:
    """Read a stored run without building its model."""
    folder = as_path(folder)
    if not locate(folder, RECORD).is_file():
        if is_unfinished(folder):
            raise InputError(
                f"{folder} is not finished. The `fit` that began it will go on with it."
            )
        problem = f"{folder} has no {RECORD}" if folder.exists() else f"There is no folder {folder}"
        raise InputError(f"{problem}. Give a folder that `convnetlab fit` made.")
    record = read_versioned(locate(folder, RECORD), Record)
    with reading_stored(locate(folder, EVIDENCE)) as path:
        tensors = _read_verified(path, record)
        if record.format_version == 1:
            record, tensors = version_1.upgrade(record, tensors)
        results = RunResults(record, Evidence.from_tensors(tensors, record.build_task()))
    with suppress(*UNREADABLE, TypeError, KeyError):  # it is then made again
        results.inspection = Inspection.read(locate(folder, INSPECTION))
    return results


def open_run(folder: StrPath, model: CustomModel | None = None) -> Run:
    """Read a stored run with its model. `model` is your own module, if it was made with one."""
    results = open_results(folder)
    try:
        classifier = results.record.rebuild(model)
    except InputError as error:
        raise InputError(f"Cannot open {folder}: {error}") from None
    with reading_stored(locate(as_path(folder), WEIGHTS)) as path:
        weights = _read_verified(path, results.record)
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


def _read_verified(path: Path, record: Record) -> dict[str, Tensor]:
    file = read_tensors(path)
    if file.checksum != record.checksums[path.name]:
        raise ValueError(f"it does not belong to this {RECORD}")
    return file.tensors

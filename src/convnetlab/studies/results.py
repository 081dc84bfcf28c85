"""What a study found, and the files that store it."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from convnetlab.runs.record import FORMAT_VERSION, read_versioned
from convnetlab.tasks.caveats import FEW
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import csv_text, unused_path, write_files
from convnetlab.utils.settings import Settings

logger = logging.getLogger(__name__)

SUMMARY, TABLE, FAVOURED_RECIPE = "study.json", "study.csv", "recipe.toml"


class Sweep(Settings):
    """The strengths that a variant listed, and how each did on validation images."""

    setting: str
    strengths: tuple[Any, ...]
    accuracies: tuple[float | None, ...]
    """None where a run failed."""
    chosen: Any
    """That with the lowest Brier score, which is steadier than accuracy."""


class UnderAttack(Settings):
    eps: float
    accuracy: float
    verdict: str
    effect: float | None = None
    interval: tuple[float, float] | None = None


class Variant(Settings):
    """Means over the seeds. A variant that diverged or was refused has no figures."""

    name: str
    verdict: str
    """`baseline`, `helps`, `hurts`, `no difference within ±x`, `no clear effect`, `diverged`,
    `refused` or `no baseline`.
    """
    accuracy: float | None = None
    effect: float | None = None
    """The accuracy less the baseline's, over the seeds that both have."""
    interval: tuple[float, float] | None = None
    val_accuracy: float | None = None
    train_accuracy: float | None = None
    accuracies: tuple[float, ...] = ()
    """For each seed."""
    under_attack: tuple[UnderAttack, ...] = ()
    parameters: int | None = None
    multiply_adds: int | None = None
    training_seconds: float | None = None
    predictions_per_second: float | None = None
    images: int | None = None
    steps: float | None = None
    epochs: float | None = None
    note: str = ""
    sweep: Sweep | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    layers: tuple[dict[str, Any], ...] = ()
    history: tuple[dict[str, float], ...] = ()
    filters: list[Any] = Field(default_factory=list)
    """The first layer's, from the first seed."""


class Summary(Settings):
    """The content of study.json."""

    format_version: int = FORMAT_VERSION
    name: str
    question: str
    data: str
    counts: dict[str, int]
    test_groups: int | None = None
    """How many independent groups the test images come in."""
    seeds: int
    """The most that any variant has."""
    within: float | None = None
    """The difference, in points, up to which a verdict says that there is none."""
    baseline: str
    notes: tuple[str, ...] = ()
    variants: tuple[Variant, ...]
    favoured: str = ""
    """The variant that did best on the validation images."""
    recipe: str = ""
    """Its settings for a fit on all images, as TOML."""
    by_members: tuple[dict[str, float], ...] = ()
    """For a study of an ensemble: accuracy against the number of members."""
    versions: dict[str, str]


_DETAILS = {"settings", "layers", "history", "filters"}


@dataclass(eq=False, repr=False)
class Study(Displayable):
    summary: Summary
    path: Path | None = None

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.summary.variants

    def table(self) -> list[dict[str, Any]]:
        """List a row for each variant, as a dict."""
        return [variant.model_dump(mode="json", exclude=_DETAILS) for variant in self.variants]

    def check_stored(self) -> None:
        """Refuse to use its folder if another study has taken its place there."""
        if (
            self.path
            and open_study(self.path).summary.model_dump_json() != self.summary.model_dump_json()
        ):
            raise InputError(f"{self.path} no longer holds this study. Give out= a page elsewhere.")

    def save(self, folder: Path) -> None:
        """Write its files. Any that the user has changed since the last time are kept beside."""
        written: dict[str, str] = {}
        with suppress(InputError):
            written = open_study(folder).editable_files()
        files = self.editable_files()
        for name, text in files.items():
            path, before = folder / name, written.get(name, "").encode(errors="replace")
            if path.exists() and path.read_bytes() != before:
                kept = path.rename(unused_path(path.with_stem(f"{path.stem}-edited")))
                logger.warning(f"{path} had been changed, so it is kept as {kept.name}.")
            elif not text:
                path.unlink(missing_ok=True)
        files[SUMMARY] = self.summary.model_dump_json()
        write_files({folder / name: text for name, text in files.items() if text})
        self.path = folder

    def editable_files(self) -> dict[str, str]:
        """Return the text of the files that a user may want to change, by name."""
        return {TABLE: self.table_text(), FAVOURED_RECIPE: self.summary.recipe}

    def table_text(self) -> str:
        rows = self.table()
        for row in rows:
            row["interval_low"], row["interval_high"] = row["interval"] or (None, None)
        first = ["name", "accuracy", "effect", "interval_low", "interval_high"]
        columns = first + [
            key
            for key in rows[0]
            if key not in {*first, "interval", "accuracies", "under_attack", "sweep"}
        ]
        for row in rows:
            row |= {
                f"accuracy_at_{in_levels(at['eps'])}": at["accuracy"] for at in row["under_attack"]
            }
        columns += dict.fromkeys(
            key for row in rows for key in row if key.startswith("accuracy_at_")
        )
        return csv_text(columns, rows)

    def __repr__(self) -> str:
        rows: list[tuple[str, Variant | UnderAttack]] = []
        for variant in self.variants:
            rows.append((variant.name, variant))
            rows += [(f"  at ε = {in_levels(at.eps)}", at) for at in variant.under_attack]
        width = max(len(name) for name, _ in rows)
        lines = [f"{'':{width}}  accuracy  seeds  effect in points (95% interval)"]
        for name, row in rows:
            accuracy = "" if row.accuracy is None else f"{row.accuracy:.1%}"
            seeds = len(getattr(row, "accuracies", ())) or ""
            lines.append(
                f"{name:{width}}  {accuracy:>8}  {seeds:>5}  {in_points(row):25}{row.verdict}"
            )
        lines += self.summary.notes[:1]
        lines += [f"{v.name}: {v.note}" for v in self.variants if v.note]
        if (groups := self.summary.test_groups or FEW) < FEW:
            lines.append(
                f"The test set has only {groups} independent groups, too few to show much."
            )
        if self.summary.favoured:
            lines.append(f"Validation favours '{self.summary.favoured}'.")
        return "\n".join(lines)


def in_levels(eps: float) -> str:
    """Write an ε as a fraction of 255."""
    return f"{255 * eps:.3g}/255"


def in_points(variant: Variant | UnderAttack) -> str:
    """Write an effect and its interval in percentage points."""
    if variant.effect is None or variant.interval is None or variant.verdict == "baseline":
        return ""
    low, high = variant.interval
    return f"{100 * variant.effect:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def open_study(folder: Path) -> Study:
    return Study(read_versioned(folder / SUMMARY, Summary), folder)

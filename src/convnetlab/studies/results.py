"""What a study found, and the files that store it."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from convnetlab.runs.record import FORMAT_VERSION, read_versioned
from convnetlab.tasks.caveats import FEW
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import csv_text, unused_path, write_files
from convnetlab.utils.settings import Settings

logger = logging.getLogger(__name__)

SUMMARY, TABLE = "study.json", "study.csv"

Verdict = Literal[
    "baseline", "helps", "hurts", "no clear effect", "diverged", "refused", "no baseline"
]


class UnderAttack(Settings):
    eps: float
    accuracy: float
    verdict: Verdict
    effect: float | None = None
    interval: tuple[float, float] | None = None


class Variant(Settings):
    """Means over the seeds. A variant that diverged or was refused has no figures."""

    name: str
    verdict: Verdict
    accuracy: float | None = None
    effect: float | None = None
    """The accuracy less the baseline's."""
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
    baseline: str
    variants: tuple[Variant, ...]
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
        """A row for each variant."""
        return [variant.model_dump(mode="json", exclude=_DETAILS) for variant in self.variants]

    def check_stored(self) -> None:
        """Refuse to use its folder if another study has taken its place there."""
        if (
            self.path
            and open_study(self.path).summary.model_dump_json() != self.summary.model_dump_json()
        ):
            raise InputError(f"{self.path} no longer holds this study. Give out= a page elsewhere.")

    def save(self, folder: Path) -> None:
        table = folder / TABLE
        if table.exists() and not _is_as_written(table, folder):
            kept = table.rename(unused_path(table.with_stem("study-edited")))
            logger.warning(f"{table} had been changed, so it is kept as {kept.name}.")
        write_files({table: self.table_text(), folder / SUMMARY: self.summary.model_dump_json()})
        self.path = folder

    def table_text(self) -> str:
        rows = self.table()
        for row in rows:
            row["interval_low"], row["interval_high"] = row["interval"] or (None, None)
        first = ["name", "accuracy", "effect", "interval_low", "interval_high"]
        columns = first + [
            key for key in rows[0] if key not in {*first, "interval", "accuracies", "under_attack"}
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
        lines = [f"{'':{width}}  accuracy  effect in points (95% interval)"]
        for name, row in rows:
            accuracy = "" if row.accuracy is None else f"{row.accuracy:.1%}"
            lines.append(f"{name:{width}}  {accuracy:>8}  {in_points(row):25}{row.verdict}")
        if (groups := self.summary.test_groups or FEW) < FEW:
            lines.append(
                f"The test set has only {groups} independent groups, too few to show much."
            )
        return "\n".join(lines)


def _is_as_written(table: Path, folder: Path) -> bool:
    with suppress(InputError):
        return table.read_bytes() == open_study(folder).table_text().encode(errors="replace")
    return False


def in_levels(eps: float) -> str:
    return f"{255 * eps:.3g}/255"


def in_points(variant: Variant | UnderAttack) -> str:
    if variant.effect is None or variant.interval is None or variant.verdict == "baseline":
        return ""
    low, high = variant.interval
    return f"{100 * variant.effect:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def open_study(folder: Path) -> Study:
    return Study(read_versioned(folder / SUMMARY, Summary), folder)

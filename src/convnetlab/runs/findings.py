"""The faults of a data set: duplicates, leaks, suspect labels, odd pictures and tiny classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.data.image_set import Splits
from convnetlab.runs.thumbnails import make_thumbnails
from convnetlab.tasks.label_noise import LabelNoise
from convnetlab.tasks.predictions import Predictions
from convnetlab.utils.settings import Settings

FEW_IMAGES = 10
SUSPECTS_IN_A_RUN = 200

_SUSPECTS_PICTURED, _SETS_PICTURED, _PICTURED_PER_SET = 48, 24, 4


class Suspect(Settings):
    """An image whose label a model disputes."""

    path: str
    label: str
    suggested: str
    confidence: float
    """In the suggested class, of a model that had not learned from the image."""
    split: str = "train"
    chance_wrong: float | None = None
    """That the label is wrong, given how many of the set's are. Format version 1 lacks it."""

    @property
    def is_likely_wrong(self) -> bool:
        return self.confidence >= 0.9 if self.chance_wrong is None else self.chance_wrong > 0.5


class WrongLabels(Settings):
    """An estimate of how many of the tested labels are wrong."""

    count: int
    interval: tuple[int, int]

    def __str__(self) -> str:
        return f"about {self.count:,} ({self.interval[0]:,} to {self.interval[1]:,})"


class Findings(Settings):
    """A data set's faults, as run.json stores them."""

    unreadable: tuple[str, ...] = ()
    skipped: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    """Every file that was left out, with the reason."""
    duplicates: tuple[tuple[str, ...], ...] = ()
    conflicts: tuple[tuple[str, ...], ...] = ()
    """Those of the duplicates whose labels differ."""
    leaks: tuple[tuple[str, ...], ...] = ()
    """Those of the duplicates that lie in more than one split."""
    suspect_labels: tuple[Suspect, ...] = ()
    """The likeliest first."""
    judged: int = 0
    """How many images had their labels tested."""
    wrong_labels: WrongLabels | None = None
    odd_pictures: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """The paths of dark, blurred and foreign pictures, by those words. Only `check` looks."""
    shortcuts: tuple[dict[str, str | float], ...] = ()
    small_classes: dict[str, int] = {}  # noqa: RUF012
    pictured: tuple[tuple[str, str, str], ...] = ()
    """The path, label and split of each image that has a thumbnail."""

    def training_suspects(self) -> list[Suspect]:
        """List the suspects outside the test split: only those may be relabelled by a model."""
        return [suspect for suspect in self.suspect_labels if suspect.split != "test"]


@dataclass(frozen=True)
class HeldOutScores:
    """Held-out predictions, reduced to what finds wrong labels, so small for any class count."""

    rows: Tensor
    """Counted through the training, validation and test images."""
    likelihood: Tensor
    """The probability of the given label."""
    confidence: Tensor
    answers: Tensor
    chance_wrong: Tensor

    @classmethod
    def of(cls, rows: Tensor, predictions: Predictions, noise: LabelNoise) -> "HeldOutScores":
        """Reduce the predictions for these rows."""
        likelihood = predictions.task.likelihood(predictions.outputs, predictions.labels)
        return cls(
            rows,
            likelihood,
            predictions.confidence,
            predictions.answers,
            noise.chance_wrong(predictions),
        )

    @classmethod
    def joined(cls, parts: Sequence["HeldOutScores"]) -> "HeldOutScores":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def find_faults(
    data: Splits,
    scores: HeldOutScores,
    noise: LabelNoise,
    paths: Sequence[str],
    most_suspects: int | None = None,
    odd_rows: Mapping[str, list[int]] | None = None,
) -> tuple[Findings, Tensor]:
    """List the data's faults, with a thumbnail of each image pictured. `paths` spans all splits."""
    sets, task = dict(data.items()), data.task
    labels = torch.cat([images.labels for images in sets.values()])
    duplicates = torch.cat([images.duplicate_ids for images in sets.values()])
    places = [(split, row) for split, images in sets.items() for row in range(len(images))]
    names = task.spell(labels)

    duplicate_sets = sorted(
        _duplicate_sets(duplicates), key=lambda rows: (-len(rows), paths[rows[0]])
    )
    conflicts = [rows for rows in duplicate_sets if len({names[row] for row in rows}) > 1]
    leaks = [rows for rows in duplicate_sets if len({places[row][0] for row in rows}) > 1]
    order = (scores.likelihood / scores.confidence).argsort(stable=True)
    order = order[~task.is_right(scores.answers, labels[scores.rows])[order]][:most_suspects]
    suspect_rows = scores.rows[order].tolist()
    shown = [row for row in suspect_rows if row < len(data.pool)][:_SUSPECTS_PICTURED]
    shown += [row for row in suspect_rows if row >= len(data.pool)][: _SUSPECTS_PICTURED // 2]
    for kind in (conflicts, leaks, duplicate_sets):
        shown += [r for rows in kind[:_SETS_PICTURED] for r in _rows_to_show(rows, names, places)]
    odd_rows = odd_rows or {}
    shown += [row for rows in odd_rows.values() for row in rows[:_SETS_PICTURED]]
    shown = list(dict.fromkeys(shown))

    def as_paths(kind: list[list[int]]) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(sorted(paths[row] for row in rows)) for rows in kind)

    counts = task.strata(labels).bincount(minlength=len(data.classes)).tolist()
    answers, confidences = task.spell(scores.answers[order]), scores.confidence[order].tolist()
    chances = scores.chance_wrong[order].tolist()
    count, low, high = (round(rate * len(scores.rows)) for rate in (noise.rate, *noise.interval))
    findings = Findings(
        skipped=dict(data.skipped),
        duplicates=as_paths(duplicate_sets),
        conflicts=as_paths(conflicts),
        leaks=as_paths(leaks),
        suspect_labels=tuple(
            Suspect(
                path=paths[row],
                label=names[row],
                suggested=answer,
                confidence=confidence,
                split=places[row][0],
                chance_wrong=chance,
            )
            for row, answer, confidence, chance in zip(
                suspect_rows, answers, confidences, chances, strict=True
            )
        ),
        judged=len(scores.rows),
        wrong_labels=WrongLabels(count=count, interval=(low, high)) if len(scores.rows) else None,
        odd_pictures={kind: tuple(paths[row] for row in rows) for kind, rows in odd_rows.items()},
        small_classes={c: n for c, n in zip(data.classes, counts, strict=True) if n < FEW_IMAGES},
        pictured=tuple((paths[row], names[row], places[row][0]) for row in shown),
    )
    images = (sets[split].images[n : n + 1] for split, n in (places[row] for row in shown))
    return findings, make_thumbnails(images, data.format)


def _duplicate_sets(duplicate_ids: Tensor) -> list[list[int]]:
    """List the rows of each picture that occurs more than once."""
    _, kinds, sizes = duplicate_ids.unique(return_inverse=True, return_counts=True)
    rows, duplicate_sets = (sizes[kinds] > 1).nonzero()[:, 0], dict[int, list[int]]()
    for row, kind in zip(rows.tolist(), kinds[rows].tolist(), strict=True):
        duplicate_sets.setdefault(kind, []).append(row)
    return list(duplicate_sets.values())


def _rows_to_show(rows: list[int], names: list[str], places: list[tuple[str, int]]) -> list[int]:
    """Pick a few rows of a set of duplicates, first those that differ in label or split."""
    distinct = {(names[row], places[row][0]): row for row in rows}
    return list(dict.fromkeys([*distinct.values(), *rows[:_PICTURED_PER_SET]]))[:_PICTURED_PER_SET]

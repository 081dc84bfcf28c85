"""What is wrong with a data set: copies, leaks, doubtful labels and tiny classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.data.image_set import Splits
from convnetlab.runs.thumbnails import make_thumbnails
from convnetlab.tasks.predictions import Predictions
from convnetlab.utils.settings import Settings

FEW_IMAGES = 10
SUSPECTS_IN_A_RUN = 200

_SUSPECTS_PICTURED, _FAMILIES_PICTURED, _OF_A_FAMILY = 48, 24, 4


class Suspect(Settings):
    path: str
    label: str
    suggested: str
    confidence: float
    """In the suggested class, of a model that had not learned from the image."""
    split: str = "train"


class Findings(Settings):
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
    small_classes: dict[str, int] = {}  # noqa: RUF012
    pictured: tuple[tuple[str, str, str], ...] = ()
    """The path, label and split of each image that has a thumbnail."""

    def training_suspects(self) -> list[Suspect]:
        """The labels that may be mended on a model's word, which a test label may not."""
        return [suspect for suspect in self.suspect_labels if suspect.split != "test"]


@dataclass(frozen=True)
class LabelTests:
    """What models said of images that they had not learned from. It is small for any classes."""

    rows: Tensor
    """Counted through the training, validation and test images."""
    likelihood: Tensor
    """Of the given label."""
    confidence: Tensor
    answers: Tensor

    @classmethod
    def of(cls, rows: Tensor, predictions: Predictions) -> "LabelTests":
        likelihood = predictions.task.likelihood(predictions.outputs, predictions.labels)
        return cls(rows, likelihood, predictions.confidence, predictions.answers)

    @classmethod
    def joined(cls, parts: Sequence["LabelTests"]) -> "LabelTests":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def find_faults(
    data: Splits, tests: LabelTests, paths: Sequence[str], most_suspects: int | None = None
) -> tuple[Findings, Tensor]:
    """List the data's faults, with a thumbnail of each image pictured. `paths` spans all splits."""
    sets, task = dict(data.items()), data.task
    labels = torch.cat([images.labels for images in sets.values()])
    duplicates = torch.cat([images.duplicate_ids for images in sets.values()])
    places = [(split, row) for split, images in sets.items() for row in range(len(images))]
    names = task.spell(labels)

    families = sorted(_families(duplicates), key=lambda rows: (-len(rows), paths[rows[0]]))
    conflicts = [rows for rows in families if len({names[row] for row in rows}) > 1]
    leaks = [rows for rows in families if len({places[row][0] for row in rows}) > 1]
    order = (tests.likelihood / tests.confidence).argsort(stable=True)
    order = order[~task.is_right(tests.answers, labels[tests.rows])[order]][:most_suspects]
    doubted = tests.rows[order].tolist()
    shown = [row for row in doubted if row < len(data.pool)][:_SUSPECTS_PICTURED]
    shown += [row for row in doubted if row >= len(data.pool)][: _SUSPECTS_PICTURED // 2]
    for kind in (conflicts, leaks, families):
        shown += [r for rows in kind[:_FAMILIES_PICTURED] for r in _spread(rows, names, places)]
    shown = list(dict.fromkeys(shown))

    def as_paths(kind: list[list[int]]) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(sorted(paths[row] for row in rows)) for rows in kind)

    counts = task.strata(labels).bincount(minlength=len(data.classes)).tolist()
    answers, confidences = task.spell(tests.answers[order]), tests.confidence[order].tolist()
    findings = Findings(
        skipped=dict(data.skipped),
        duplicates=as_paths(families),
        conflicts=as_paths(conflicts),
        leaks=as_paths(leaks),
        suspect_labels=tuple(
            Suspect(
                path=paths[row],
                label=names[row],
                suggested=answer,
                confidence=confidence,
                split=places[row][0],
            )
            for row, answer, confidence in zip(doubted, answers, confidences, strict=True)
        ),
        judged=len(tests.rows),
        small_classes={c: n for c, n in zip(data.classes, counts, strict=True) if n < FEW_IMAGES},
        pictured=tuple((paths[row], names[row], places[row][0]) for row in shown),
    )
    images = (sets[split].images[n : n + 1] for split, n in (places[row] for row in shown))
    return findings, make_thumbnails(images, data.format)


def _families(duplicate_ids: Tensor) -> list[list[int]]:
    _, kinds, sizes = duplicate_ids.unique(return_inverse=True, return_counts=True)
    rows, families = (sizes[kinds] > 1).nonzero()[:, 0], dict[int, list[int]]()
    for row, kind in zip(rows.tolist(), kinds[rows].tolist(), strict=True):
        families.setdefault(kind, []).append(row)
    return list(families.values())


def _spread(rows: list[int], names: list[str], places: list[tuple[str, int]]) -> list[int]:
    """A few of a family: first those that differ in label or split."""
    distinct = {(names[row], places[row][0]): row for row in rows}
    return list(dict.fromkeys([*distinct.values(), *rows[:_OF_A_FAMILY]]))[:_OF_A_FAMILY]

"""What is wrong with a data set: copies, leaks, doubtful labels and tiny classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.settings import Settings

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
class Opinions:
    """Of models that had not learned from these rows, counted through train, val and test."""

    rows: Tensor
    of_label: Tensor
    """The probability of the given label."""
    confidence: Tensor
    answers: Tensor

    @classmethod
    def of(cls, rows: Tensor, probabilities: Tensor, labels: Tensor) -> "Opinions":
        return cls(rows, probabilities.gather(1, labels[:, None])[:, 0], *probabilities.max(1))

    @classmethod
    def joined(cls, parts: Sequence["Opinions"]) -> "Opinions":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def find(
    data: Splits, opinions: Opinions, paths: Sequence[str], most_suspects: int | None = None
) -> tuple[Findings, list[ImageSet]]:
    """The findings, and each image that they picture. `paths` run through all three splits."""
    sets = dict(data.items())
    labels, duplicates = (
        torch.cat([getattr(s, k) for s in sets.values()]) for k in ("labels", "duplicate_ids")
    )
    places = [(split, row) for split, images in sets.items() for row in range(len(images))]
    names = [data.classes[label] for label in labels.tolist()]

    families = sorted(_families(duplicates), key=lambda rows: (-len(rows), paths[rows[0]]))
    conflicts = [rows for rows in families if len({names[row] for row in rows}) > 1]
    leaks = [rows for rows in families if len({places[row][0] for row in rows}) > 1]
    order = (opinions.of_label / opinions.confidence).argsort(stable=True)
    order = order[(opinions.answers != labels[opinions.rows])[order]][:most_suspects]
    doubted = opinions.rows[order].tolist()
    shown = [row for row in doubted if row < len(data.pool)][:_SUSPECTS_PICTURED]
    shown += [row for row in doubted if row >= len(data.pool)][: _SUSPECTS_PICTURED // 2]
    for kind in (conflicts, leaks, families):
        shown += [r for rows in kind[:_FAMILIES_PICTURED] for r in _spread(rows, names, places)]
    shown = list(dict.fromkeys(shown))

    def spelled(kind: list[list[int]]) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(sorted(paths[row] for row in rows)) for rows in kind)

    counts = zip(data.classes, labels.bincount(minlength=len(data.classes)).tolist(), strict=True)
    answers = zip(
        opinions.answers[order].tolist(), opinions.confidence[order].tolist(), strict=True
    )
    findings = Findings(
        skipped=dict(data.skipped),
        duplicates=spelled(families),
        conflicts=spelled(conflicts),
        leaks=spelled(leaks),
        suspect_labels=tuple(
            Suspect(
                path=paths[row],
                label=names[row],
                suggested=data.classes[k],
                confidence=p,
                split=places[row][0],
            )
            for row, (k, p) in zip(doubted, answers, strict=True)
        ),
        judged=len(opinions.rows),
        small_classes={name: count for name, count in counts if count < FEW_IMAGES},
        pictured=tuple((paths[row], names[row], places[row][0]) for row in shown),
    )
    return findings, [sets[s].take(slice(n, n + 1)) for s, n in (places[row] for row in shown)]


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

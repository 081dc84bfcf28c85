"""What a run keeps of its data, so that reports and ensembles can do without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from convnetlab.data.grouping.names import text_hash
from convnetlab.data.seen import Seen

_ENOUGH_ALONE, _ENOUGH_FOR_THRESHOLDS = 500, 100


class Answers(NamedTuple):
    confidence: Tensor
    right: Tensor
    groups: Tensor
    from_test: int
    """So many of them are for test images."""

    def support_thresholds(self) -> bool:
        """Whether they are enough to say how right the model is above some confidence."""
        return len(self.right) >= _ENOUGH_FOR_THRESHOLDS and len(self.groups.unique()) >= 30


@dataclass(frozen=True, eq=False)
class Evidence:
    held_out_probabilities: Tensor
    """For training and validation images, each from a model that had not learned from it."""
    held_out_labels: Tensor
    held_out_ids: Tensor
    held_out_groups: Tensor
    test_probabilities: Tensor
    test_labels: Tensor
    test_ids: Tensor
    test_groups: Tensor
    test_leaks: Tensor
    """Which test images share a picture or a group with one that helped to make the model."""
    seen_hashes: Tensor
    """These three are the parts of a `Seen`, which takes in all that a source run had seen."""
    seen_sketches: Tensor
    seen_groups: Tensor
    pictured_rows: Tensor
    """The test images that `pictures` shows: some from each cell of the confusion matrix."""
    pictures: Tensor
    finding_pictures: Tensor
    """One for each of the record's `findings.pictured`."""
    sample_rows: Tensor
    """The test images that `samples` holds at full size: a random few, to attack and explain."""
    samples: Tensor
    mistake_rows: Tensor
    """The same for the worst mistakes."""
    mistakes: Tensor

    @classmethod
    def from_version_1(cls, old: Mapping[str, Tensor], names: Mapping[str, Sequence[str]]) -> Self:
        """Convert the first format, which knew no ids, groups or sketches."""
        kept = {name: old[name] for name in cls.__dataclass_fields__ if name in old}
        seen = Seen(torch.cat([old["train_fingerprints"], old["val_fingerprints"]]))
        val_ids, test_ids = (name_ids(names[split]) for split in ("val", "test"))
        chances = old["val_probabilities"]
        rows = (chances.amax(1) > chances.amin(1)).nonzero()[:, 0]  # even ones marked no prediction
        return cls(
            **kept,
            **seen.tensors(),
            held_out_probabilities=chances[rows],
            held_out_labels=old["val_labels"][rows],
            held_out_ids=val_ids[rows],
            held_out_groups=old["val_fingerprints"][rows],
            test_ids=test_ids,
            test_groups=old["test_fingerprints"],
            test_leaks=torch.isin(old["test_fingerprints"], seen.hashes),
        )

    def answers(self) -> Answers:
        """The answers on new images: the test set's and, if those are few, the held-out ones."""
        rows = ~self.test_leaks | self.test_leaks.all()
        parts = [(self.test_probabilities[rows], self.test_labels[rows], self.test_groups[rows])]
        if len(parts[0][1]) < _ENOUGH_ALONE:
            parts.append((self.held_out_probabilities, self.held_out_labels, self.held_out_groups))
        probabilities, labels, groups = map(torch.cat, zip(*parts, strict=True))
        confidence, predicted = probabilities.max(1)
        return Answers(confidence, predicted == labels, groups, len(parts[0][1]))

    def seen(self) -> Seen:
        """The images that helped to make the model."""
        parts = self.seen_hashes, self.seen_sketches, self.seen_groups
        return Seen(*parts, self.test_ids, self.test_groups)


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


def name_ids(names: Sequence[str]) -> Tensor:
    """Ids for the images of a run of format version 1, which knows them only by name."""
    return torch.tensor([text_hash(name) for name in names], dtype=torch.int64)

"""The predictions and sample images that a run stores, so reports and ensembles need no data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from convnetlab.data.chunked import gather, gather_chunks
from convnetlab.data.image_set import Splits
from convnetlab.data.seen import Seen
from convnetlab.runs.thumbnails import choose_thumbnail_rows, make_thumbnails
from convnetlab.tasks.base import Task
from convnetlab.tasks.predictions import Predictions
from convnetlab.utils.seeding import stream

_ENOUGH_TEST_IMAGES = 500
_SAMPLE_BYTES, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**21, 32, 500
_MISTAKES_EXPLAINED = 4

# The names in evidence.safetensors, which are part of the format.
_STORED_COLUMNS = {"outputs": "probabilities", "labels": "labels", "ids": "ids", "groups": "groups"}
_STORED_NAMES = {
    "test_leaks": "test_leaks",
    "thumbnail_rows": "pictured_rows",
    "thumbnails": "pictures",
    "finding_thumbnails": "finding_pictures",
    "sample_rows": "sample_rows",
    "samples": "samples",
    "mistake_rows": "mistake_rows",
    "mistakes": "mistakes",
}


@dataclass(frozen=True, eq=False)
class Evidence:
    """The content of evidence.safetensors: predictions, hashes of seen images, and samples."""

    held_out: Predictions
    """For training and validation images, each from a model that had not learned from it."""
    test: Predictions
    test_leaks: Tensor
    """Which test images share a picture or a group with one that helped to make the model."""
    seen: Seen
    """The images that helped to make the model, with all that a source run had seen."""
    thumbnail_rows: Tensor
    """The test images that `thumbnails` shows: some from each cell of the confusion matrix."""
    thumbnails: Tensor
    finding_thumbnails: Tensor
    """One for each of the record's `findings.pictured`."""
    sample_rows: Tensor
    """The test images that `samples` holds at full size: a random few, to attack and explain."""
    samples: Tensor
    mistake_rows: Tensor
    """The same for the worst mistakes."""
    mistakes: Tensor

    @classmethod
    def collect(
        cls,
        data: Splits,
        held_out: Predictions,
        test: Predictions,
        inherited: Iterable[Seen | None],
        finding_thumbnails: Tensor,
    ) -> Self:
        """Gather a fit's evidence. `inherited` is what its source runs had seen."""
        images, leaks = data.test.images, data.leaks()
        leaked = Seen(torch.cat([data.test.ids[leaks], data.test.pixel_hashes[leaks]]))
        count = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, _SAMPLE_BYTES // images[0].numel()))
        sample = torch.randperm(len(test), generator=stream(0, "report sample"))[:count]
        mistakes, shown = test.worst_mistakes()[:_MISTAKES_EXPLAINED], choose_thumbnail_rows(test)
        return cls(
            held_out=held_out,
            test=test,
            test_leaks=leaks,
            seen=Seen.union([Seen.of(data.pool), leaked, *inherited]),
            thumbnail_rows=shown,
            thumbnails=make_thumbnails(gather_chunks(images, shown), data.format, len(shown)),
            finding_thumbnails=finding_thumbnails,
            sample_rows=sample,
            samples=gather(images, sample),
            mistake_rows=mistakes,
            mistakes=gather(images, mistakes),
        )

    def __post_init__(self) -> None:
        seen = replace(self.seen, test_ids=self.test.ids, test_groups=self.test.groups)
        object.__setattr__(self, "seen", seen)

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor], task: Task) -> Self:
        """Rebuild it from the stored tensors. This inverts `tensors`."""
        held_out, test = (
            Predictions(task, **{k: stored[f"{part}_{v}"] for k, v in _STORED_COLUMNS.items()})
            for part in ("held_out", "test")
        )
        seen = Seen(*(stored[name] for name in Seen().tensors()))
        others = {name: stored[key] for name, key in _STORED_NAMES.items()}
        return cls(held_out, test, seen=seen, **others)

    def tensors(self) -> dict[str, Tensor]:
        """Flatten it into the tensors that a run stores."""
        predictions = {
            f"{part}_{key}": getattr(getattr(self, part), name)
            for part in ("held_out", "test")
            for name, key in _STORED_COLUMNS.items()
        }
        others = {key: getattr(self, name) for name, key in _STORED_NAMES.items()}
        return predictions | self.seen.tensors() | others

    @property
    def is_fair_test(self) -> Tensor:
        """A mask of the test images without a leak, or of all if every one has leaked."""
        return ~self.test_leaks | self.test_leaks.all()

    def on_new_images(self) -> Predictions:
        """Return the fair test predictions and, if those are few, the held-out ones too."""
        test = self.test.take(self.is_fair_test)
        return test + self.held_out if len(test) < _ENOUGH_TEST_IMAGES else test

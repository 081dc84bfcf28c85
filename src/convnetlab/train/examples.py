"""Drawing batches."""

from collections.abc import Iterator
from itertools import count, islice
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.classifier import Classifier
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import ImageSet
from convnetlab.data.mapped import collect, gather, portions
from convnetlab.optim.schedule import Schedule
from convnetlab.pixels import Size, channels_last, resize
from convnetlab.regularisers.base import Batch, Context, Regulariser
from convnetlab.seeding import stream
from convnetlab.train.difficulty import Difficulty

_SHARE_WITH_VAL = 0.15


class Step(NamedTuple):
    number: int
    epoch: int
    order: Tensor
    """Of the whole epoch."""
    rows: Tensor
    """The batch or, for `hard_examples`, the candidates for it."""
    opens_epoch: bool
    closes_epoch: bool


class Examples:
    """The training set as the loop draws from it: on the device, and no larger than needed."""

    def __init__(
        self,
        model: Classifier,
        images: ImageSet,
        late: int,
        schedule: Schedule,
        regularisers: list[tuple[Regulariser, Context]],
        conditions: Conditions,
    ) -> None:
        """The last `late` of the images join in only for the last epochs."""
        originals, hardware = len(images), conditions.hardware
        if model.framing.size[0] < model.input_size[0]:
            smaller = (resize(part, model.framing.size) for part in portions(images.images))
            images = ImageSet(collect(smaller, originals), images.labels, images.classes)
        for regulariser, context in regularisers:
            images = regulariser.examples(images, context)
        self.device, self.classes = hardware.device, len(model.classes)
        self.images = hardware.hold(channels_last(images.images))
        self.labels = images.labels.to(self.device)
        self._is_early = torch.arange(len(images)) % originals < originals - late

        early = int(self._is_early.sum())
        self.batches, self.total = schedule.batches(early), schedule.total_steps(early)
        self.epochs = ceil(self.total / self.batches)
        late_epochs = max(1, round(_SHARE_WITH_VAL * self.epochs)) if late else 0
        self.early_epochs = max(1, self.epochs - late_epochs)
        self.oversupply = min(schedule.hard_examples, max(1, self.batches // 2))
        self.difficulty = Difficulty(len(images), stream(conditions.seed, "picks", self.device))
        self.visits = torch.zeros_like(self.labels)
        self._seed = conditions.seed

    def memory(self) -> dict[str, Tensor]:
        """What it has gathered along the run."""
        return {"visits": self.visits, "doubts": self.difficulty.doubts}

    def steps(self, first: int) -> Iterator[Step]:
        """Each epoch is a new shuffle. Starting later gives the same steps from there on."""
        return islice(self._all_steps(stream(self._seed, "order")), first, self.total)

    def batch(self, rows: Tensor, size: Size) -> Batch:
        if self.oversupply > 1:
            rows = self.difficulty.harder(rows, len(rows) // self.oversupply)
        images = resize(gather(self.images, rows).to(self.device), size, sharp=True)
        targets = F.one_hot(self.labels[rows], self.classes).float()
        visits = self.visits[rows]
        self.visits[rows] = visits + 1
        return Batch(images, targets, rows, visits)

    def _all_steps(self, generator: torch.Generator) -> Iterator[Step]:
        for epoch in count():
            order = torch.randperm(len(self.labels), generator=generator)
            order = order[self._is_early[order]] if epoch < self.early_epochs else order
            order = order.to(self.device)
            supply = order.repeat(self.oversupply).view(-1, self.oversupply)
            for place, rows in enumerate(supply.tensor_split(self.batches)):
                number = epoch * self.batches + place
                closes = place == self.batches - 1 or number == self.total - 1
                yield Step(number, epoch, order, rows.flatten(), place == 0, closes)

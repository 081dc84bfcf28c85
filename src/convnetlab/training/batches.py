"""Drawing batches."""

from collections.abc import Iterator
from itertools import count, islice
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import chunks, collect, gather
from convnetlab.data.image_set import ImageSet
from convnetlab.models.classifier import Classifier
from convnetlab.training.context import RunContext
from convnetlab.training.hard_examples import HardExampleSampler
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.training.regularisers.base import Batch, Regulariser, RegulariserContext
from convnetlab.utils.pixels import Size, channels_last, resize
from convnetlab.utils.seeding import stream

_SHARE_WITH_VAL = 0.15


class Step(NamedTuple):
    """One training step: its place in the run, and its rows of the training set."""

    number: int
    epoch: int
    order: Tensor
    """Of the whole epoch."""
    rows: Tensor
    """The batch or, for `hard_examples`, the candidates for it."""
    starts_epoch: bool
    ends_epoch: bool


class BatchSource:
    """The training set as the loop draws from it: on the device, and no larger than needed."""

    def __init__(
        self,
        model: Classifier,
        images: ImageSet,
        val_count: int,
        schedule: Schedule,
        regularisers: list[tuple[Regulariser, RegulariserContext]],
        context: RunContext,
    ) -> None:
        """Move the images to the device. The last `val_count` join only for the last epochs."""
        originals, hardware = len(images), context.hardware
        if model.view_config.size[0] < model.input_size[0]:
            smaller = (resize(part, model.view_config.size) for part in chunks(images.images))
            images = images.like(collect(smaller, originals), images.labels)
        for regulariser, own_context in regularisers:
            images = regulariser.examples(images, own_context)
        self.device, self.task = hardware.device, model.task
        self.images = hardware.hold(channels_last(images.images))
        self.labels = images.labels.to(self.device)
        self._is_early = torch.arange(len(images)) % originals < originals - val_count

        early = int(self._is_early.sum())
        self.batches, self.total = schedule.batches(early), schedule.total_steps(early)
        self.epochs = ceil(self.total / self.batches)
        late_epochs = max(1, round(_SHARE_WITH_VAL * self.epochs)) if val_count else 0
        self.early_epochs = max(1, self.epochs - late_epochs)
        self.oversampling = min(schedule.hard_examples, max(1, self.batches // 2))
        self.sampler = HardExampleSampler(len(images), stream(context.seed, "picks", self.device))
        self.visits = torch.zeros(len(images), dtype=torch.int64, device=self.device)
        self._seed = context.seed

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that training changes in place, for a checkpoint."""
        return {"visits": self.visits, "losses": self.sampler.losses}

    def steps(self, first: int) -> Iterator[Step]:
        """Yield the steps from `first` on, as a run from 0 would. Each epoch is a new shuffle."""
        return islice(self._all_steps(stream(self._seed, "order")), first, self.total)

    def batch(self, rows: Tensor, size: Size) -> Batch:
        """Gather and resize a batch, and count the visit to each of its rows."""
        if self.oversampling > 1:
            rows = self.sampler.pick(rows, len(rows) // self.oversampling)
        images = resize(gather(self.images, rows).to(self.device), size, sharp=True)
        targets = self.task.targets(self.labels[rows])
        visits = self.visits[rows]
        self.visits[rows] = visits + 1
        return Batch(images, targets, rows, visits)

    def _all_steps(self, generator: torch.Generator) -> Iterator[Step]:
        for epoch in count():
            order = torch.randperm(len(self.labels), generator=generator)
            order = order[self._is_early[order]] if epoch < self.early_epochs else order
            order = order.to(self.device)
            supply = order.repeat(self.oversampling).view(-1, self.oversampling)
            for place, rows in enumerate(supply.tensor_split(self.batches)):
                number = epoch * self.batches + place
                closes = place == self.batches - 1 or number == self.total - 1
                yield Step(number, epoch, order, rows.flatten(), place == 0, closes)

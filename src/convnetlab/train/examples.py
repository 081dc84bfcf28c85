"""Drawing batches."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.data.mapped import gather
from convnetlab.device import Hardware
from convnetlab.pixels import channels_last, resize
from convnetlab.regularisers.base import Batch, Context, Regulariser
from convnetlab.seeding import stream


class Examples:
    """The training set as the loop draws from it: on the device, and no larger than needed."""

    def __init__(
        self,
        model: Classifier,
        images: ImageSet,
        regularisers: list[tuple[Regulariser, Context]],
        hardware: Hardware,
    ) -> None:
        if model.framing.size[0] < model.input_size[0]:
            images = replace(images, images=resize(images.images, model.framing.size))
        for regulariser, context in regularisers:
            images = regulariser.examples(images, context)
        self.device, self.classes = hardware.device, len(model.classes)
        self.images = hardware.hold(channels_last(images.images))
        self.labels = images.labels.to(self.device)

    def __len__(self) -> int:
        return len(self.labels)

    def orders(self, seed: int) -> Iterator[Tensor]:
        """A new shuffle for each epoch."""
        generator = stream(seed, "order")
        while True:
            yield torch.randperm(len(self), generator=generator).to(self.device)

    def batch(self, rows: Tensor, size: tuple[int, int], epoch: int) -> Batch:
        images = resize(gather(self.images, rows).to(self.device), size)
        return Batch(images, F.one_hot(self.labels[rows], self.classes).float(), rows, epoch)

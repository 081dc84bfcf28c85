"""The base class of regularisers, and the batch and context that its hooks get."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from convnetlab.data.image_set import ImageSet
from convnetlab.models.classifier import Classifier
from convnetlab.models.modules import trainable_weights
from convnetlab.tasks.base import Task
from convnetlab.utils.seeding import stream
from convnetlab.utils.settings import Settings


@dataclass(frozen=True)
class Batch:
    """A training batch on its way through the regularisers."""

    images: Tensor
    """uint8 for as long as the changes allow, then floats on the scale of [0, 1]."""
    targets: Tensor
    """(N, classes): the probability wanted for each class."""
    rows: Tensor
    """Where the images are in the training set."""
    visits: Tensor | int = 0
    """How often each has been trained on before."""

    def with_images(self, images: Tensor) -> "Batch":
        return replace(self, images=images)


@dataclass(frozen=True)
class RegulariserContext:
    """The net in training, and one regulariser's own random stream."""

    net: nn.Module
    task: Task
    generator: torch.Generator
    seed: int = 0
    """The generator's, which cannot be asked while a CUDA graph is recorded."""

    @classmethod
    def of(cls, owner: "Regulariser", model: Classifier, seed: int) -> "RegulariserContext":
        """Make a regulariser's context. Its class name and the seed decide its random stream."""
        generator = stream(seed, type(owner).__name__, model.device)
        return cls(model.net, model.task, generator, generator.initial_seed())

    def weights(self) -> list[nn.Parameter]:
        return trainable_weights(self.net)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        values = torch.empty(shape, device=self.generator.device)
        return values.uniform_(low, high, generator=self.generator)

    def integers(self, count: int, below: int) -> Tensor:
        device = self.generator.device
        return torch.randint(below, (count,), generator=self.generator, device=device)

    def normal_like(self, tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor.shape, generator=self.generator, device=self.generator.device)
        return noise.to(tensor.device)


class Regulariser(Settings):
    """The base class: its fields are settings of a recipe, and its methods optional hooks.

    The training loop leaves out one that is not `active`, so zero strength is exactly none.
    """

    @property
    def active(self) -> bool:
        raise NotImplementedError

    @property
    def copies(self) -> int:
        """The factor by which `examples` enlarges the training set."""
        return 1

    def examples(self, images: ImageSet, context: RegulariserContext) -> ImageSet:
        """Change the training set, once, before training starts."""
        return images

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        """Change a batch's images or targets before the forward pass."""
        return batch

    def during_step(self, context: RegulariserContext) -> AbstractContextManager[None]:
        """Return a context manager that surrounds the forward and the backward pass."""
        return nullcontext()

    def penalty(self, context: RegulariserContext) -> Tensor | float:
        """Return a term to add to the loss."""
        return 0.0

    def after_update(self, context: RegulariserContext) -> None:
        """Change the weights after the optimiser's step."""

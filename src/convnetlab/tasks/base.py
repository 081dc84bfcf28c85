"""The interface of a task.

Its methods pass these tensors around, each with a row for each image:

- *labels*: the truth, as `encode` gives it and an `ImageSet` holds it;
- *targets*: the truth as floats, (N, classes), which regularisers may blend;
- *logits*: what a model returns, (N, classes);
- *outputs*: logits after `activate`, such as probabilities;
- *answers*: what `decide` makes of outputs. They have the form of labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from convnetlab.tasks.calibration import Calibration

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Task(ABC):
    """A kind of label, together with the classes of one data set."""

    name: ClassVar[str]
    """Its key in `TASKS`, which runs store."""
    own_metrics: ClassVar[frozenset[str]] = frozenset()
    """The figures that `metrics` adds to those of `accuracy_of`. A stored run must have them."""

    classes: tuple[str, ...]
    """A name for each output of the model."""

    # Reading labels

    @classmethod
    @abstractmethod
    def accepts(cls, labels: Sequence[str]) -> bool:
        """Say whether labels, as the source spells them, are of this kind."""

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: Sequence[str], order: Sequence[str] = ()) -> Self:
        """Find the classes. `order` is the source's own order of them, if it has one."""

    @abstractmethod
    def encode(self, labels: Sequence[str]) -> Tensor:
        """Turn labels from text into a tensor."""

    @abstractmethod
    def spell(self, labels: Tensor) -> list[str]:
        """Turn labels or answers back into text."""

    @abstractmethod
    def strata(self, labels: Tensor) -> Tensor:
        """Give each image the position of one class, by which splits and folds are kept even."""

    # Training

    @abstractmethod
    def targets(self, labels: Tensor) -> Tensor:
        """Return the outputs that a perfect model would give."""

    @property
    @abstractmethod
    def chance(self) -> float:
        """The value of each output for a model that guesses."""

    @abstractmethod
    def sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute each image's training loss. Both arguments may have further leading axes."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the mean training loss of a batch."""
        return self.sample_losses(logits, targets).mean()

    @abstractmethod
    def sampled_loss(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Sum the losses against labels that are drawn from the model's own outputs."""

    @abstractmethod
    def calibrate(
        self, logits: Tensor, labels: Tensor, counts: Tensor | None = None, balance: float = 0
    ) -> Calibration:
        """Fit a calibration to held-out logits.

        `balance` runs from the classes' `counts` in training (0) to equal weight for all (1).
        """

    # Predicting

    @abstractmethod
    def activate(self, logits: Tensor) -> Tensor:
        """Turn logits into outputs, along the last axis."""

    @abstractmethod
    def to_logits(self, outputs: Tensor) -> Tensor:
        """Invert `activate`."""

    def average(self, logits: Sequence[Tensor]) -> Tensor:
        """Return the logits of the mean of several views' or members' outputs."""
        return self.to_logits(self.activate(torch.stack(list(logits))).mean(0))

    @abstractmethod
    def decide(self, outputs: Tensor) -> Tensor:
        """Turn outputs into answers, along the last axis."""

    def answer(self, logits: Tensor) -> Tensor:
        """Turn logits into answers."""
        return self.decide(self.activate(logits))

    @abstractmethod
    def confidence(self, outputs: Tensor) -> Tensor:
        """Say how sure the model is of each answer, from 0 to 1."""

    @abstractmethod
    def close_calls(self, logits: Tensor) -> Tensor:
        """Mark the images whose answer the rounding of bf16 could change."""

    def decode(self, outputs: Tensor) -> list[dict[str, Any]]:
        """Describe each image's answer as `predict` gives it."""
        pairs = zip(
            self.spell(self.decide(outputs)), self.confidence(outputs).tolist(), strict=True
        )
        return [{"label": label, "confidence": confidence} for label, confidence in pairs]

    # Scoring

    @abstractmethod
    def is_right(self, answers: Tensor, labels: Tensor) -> Tensor:
        """Mark the answers that agree with their labels."""

    @abstractmethod
    def likelihood(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the probability that the model gives each image's label."""

    def squared_errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute each image's Brier score, by which the search compares models.

        It varies less than accuracy, and no one image can dominate it.
        """
        return (outputs - self.targets(labels)).square().sum(1)

    @abstractmethod
    def metrics(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Metrics:
        """Compute the figures of a test: those of `accuracy_of`, and any of its own."""

    @abstractmethod
    def describe(self, metrics: Metrics, held_out: Metrics | None) -> list[str]:
        """Put a test's figures into lines for the terminal."""

    # Attacking

    @abstractmethod
    def log_odds_against(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute a loss for each image whose gradient stays large when the model is sure."""

    @abstractmethod
    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Measure how safely each answer is right. It is below zero for a wrong one."""

"""Single-label classification: each image is of exactly one class."""

from collections.abc import Sequence
from math import log
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.tasks import calibration
from convnetlab.tasks.base import Metrics, Task
from convnetlab.tasks.calibration import Calibration, class_weights
from convnetlab.tasks.caveats import caveats, headline
from convnetlab.tasks.class_names import find_classes, label_positions
from convnetlab.tasks.metrics import classification_metrics


class SingleLabel(Task):
    """Labels are int64 positions among the classes, and outputs are softmax probabilities."""

    name = "single"
    own_metrics = frozenset({"balanced_accuracy", "majority_baseline", "by_class"})

    @classmethod
    def accepts(cls, labels: Sequence[str]) -> bool:
        return True

    @classmethod
    def from_labels(cls, labels: Sequence[str], order: Sequence[str] = ()) -> Self:
        return cls(find_classes(labels, order))

    def encode(self, labels: Sequence[str]) -> Tensor:
        return label_positions(labels, self.classes)

    def spell(self, labels: Tensor) -> list[str]:
        return [self.classes[position] for position in labels.tolist()]

    def strata(self, labels: Tensor) -> Tensor:
        return labels

    def targets(self, labels: Tensor) -> Tensor:
        return F.one_hot(labels, len(self.classes)).float()

    @property
    def chance(self) -> float:
        return 1 / len(self.classes)

    def sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.logsumexp(-1) - (logits * targets).sum(-1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def sampled_loss(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        probabilities = logits.detach().softmax(1).nan_to_num(1.0)  # the loop reports a divergence
        labels = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
        return F.cross_entropy(logits, labels, reduction="sum")

    def calibrate(
        self, logits: Tensor, labels: Tensor, counts: Tensor | None = None, balance: float = 0
    ) -> Calibration:
        offsets = torch.zeros(len(self.classes))
        if balance and counts is not None:
            offsets = calibration.fit_offsets(logits, labels, class_weights(counts, balance))
        return Calibration(calibration.fit_temperature(logits + offsets, labels), offsets)

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def to_logits(self, outputs: Tensor) -> Tensor:
        return outputs.clamp_min(1e-30).log()

    def average(self, logits: Sequence[Tensor]) -> Tensor:
        # In logarithms throughout, or a tiny probability would lose its gradient.
        return torch.stack(list(logits)).log_softmax(2).logsumexp(0) - log(len(logits))

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def answer(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.amax(-1)

    def close_calls(self, logits: Tensor) -> Tensor:
        first, second = logits.topk(2).values.T
        return first - second < 0.05 + 0.015 * (first - logits.amin(1))

    def is_right(self, answers: Tensor, labels: Tensor) -> Tensor:
        return answers == labels

    def likelihood(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _at(outputs, labels)

    def metrics(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> Metrics:
        return classification_metrics(self.decide(outputs), labels, self.classes, groups)

    def describe(self, metrics: Metrics, held_out: Metrics | None) -> list[str]:
        first = headline(metrics)
        low, high = first["interval"]
        return [
            f"Accuracy {first['accuracy']:.1%} on {first['count']:,} test images "
            f"(95% interval {low:.1%} to {high:.1%})",
            *caveats(metrics, held_out),
            f"Balanced accuracy {first['balanced_accuracy']:.1%}; "
            f"always naming the commonest class gives {first['majority_baseline']:.1%}",
        ]

    def log_odds_against(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute log((1 − p) / p) for the label's probability p.

        The cross-entropy is the softplus of this, so their gradients point the same way.
        """
        return _others(logits, labels).logsumexp(1) - _at(logits, labels)

    def margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        return _at(logits, labels) - _others(logits, labels).amax(1)


def _at(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels[:, None])[:, 0]


def _others(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)

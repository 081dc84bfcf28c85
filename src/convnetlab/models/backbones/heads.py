"""The kNN and RBF heads, which store training examples. Gradients flow through both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.utils.device import full_precision

_INVERSE_TEMPERATURE = 1 / 0.07  # of a neighbour's vote, by its cosine, as in DINO's evaluation
_VOTE_SMOOTHING = 0.01


class ExampleHead(nn.Module):
    """A head that stores the features of examples, and reads only that many of the last features.

    Its buffers take their shapes from the state dict that is loaded.
    """

    examples: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, value in {"examples": torch.ones(1, 1), **buffers}.items():
            self.register_buffer(name, value)

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            return self.scores(features[:, -self.examples.shape[1] :].to(self.examples.dtype))

    def scores(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name, old in list(self.named_buffers()):
            setattr(self, name, old.new_empty(state.get(prefix + name, old).shape))
        super()._load_from_state_dict(state, prefix, *rest)


class Neighbours(ExampleHead):
    """The kNN head: a vote of the nearest examples by cosine. `examples` have length 1."""

    labels: Tensor
    voters: Tensor
    """As long as the number of neighbours, so that this is a constant of an exported graph."""

    def __init__(self, classes: int) -> None:
        super().__init__(labels=torch.zeros(1, dtype=torch.int64), voters=torch.ones(1))
        self.classes = classes

    def scores(self, features: Tensor) -> Tensor:
        cosines, rows = (F.normalize(features) @ self.examples.T).topk(len(self.voters))
        return vote(cosines, self.labels[rows], self.classes)


class Kernel(ExampleHead):
    """The RBF head: a weighted sum of Gaussian kernels, one on each example."""

    weight: Tensor
    bias: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__(weight=torch.zeros(1, classes), bias=torch.zeros(classes))

    def scores(self, features: Tensor) -> Tensor:
        return gaussian_kernel(features, self.examples) @ self.weight + self.bias


def vote(cosines: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Compute logits from each image's neighbours, (N, k). A class with no vote stays possible."""
    is_class = labels[:, :, None] == torch.arange(classes, device=labels.device)
    weights = (_INVERSE_TEMPERATURE * cosines).softmax(1)
    shares = (weights[:, :, None] * is_class.to(cosines.dtype)).sum(1)
    return (shares + _VOTE_SMOOTHING / classes).log()


def gaussian_kernel(rows: Tensor, examples: Tensor) -> Tensor:
    """Compute exp(−γ·‖a − b‖²), where 1/γ is the mean squared distance between centred examples."""
    norms = examples.square().sum(1)
    distances = rows.square().sum(1, keepdim=True) + norms - 2 * rows @ examples.T
    return (-distances / (2 * norms.mean() + 1e-12)).exp()

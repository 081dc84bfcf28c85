"""A softmax head on frozen features, which are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab import progress
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.data.splitting import ranks_in_class
from convnetlab.metrics import fit_temperature, loss_and_accuracy
from convnetlab.nets.backbone import Transferred
from convnetlab.train.monitor import History

_PENALTIES = (1.0, 0.1, 0.01, 1e-3, 1e-4)
_FOLDS = 5
_CROSS_VALIDATE_BELOW = 2000  # with more images, one held-out fold is evidence enough
_CURVE_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


@dataclass(frozen=True)
class FittedHead:
    penalty: float
    history: History
    """Results by the number of training images."""
    held_out_logits: Tensor
    """From cross-validation on the training images."""
    held_out_labels: Tensor
    val_logits: Tensor


def fit_head(
    model: Classifier, images: ImageSet, val: ImageSet, seed: int, penalty: float = 0
) -> FittedHead:
    """Fit the output layer of a transferred model in place. Zero lets the data pick the penalty."""
    [net] = [module for module in model.modules() if isinstance(module, Transferred)]
    features = model.sweep(
        lambda batch: net.features(model.views(batch)[0]),
        torch.cat([images.images, val.images]),
        "Computing features",
    )
    mean, deviation = _moments(features[: len(images)])
    train, held_out = ((features - mean) / deviation).split([len(images), len(val)])
    # The best weights lie in the span of the training features, which may be far smaller.
    basis = torch.linalg.qr(train.T).Q if len(train) < train.shape[1] / 2 else None
    if basis is not None:
        train, held_out = train @ basis, held_out @ basis

    problem = _Softmax(train, images.labels, len(images.classes))
    ranks = ranks_in_class(images, seed, "folds")
    folds = torch.arange(_FOLDS if len(images) < _CROSS_VALIDATE_BELOW else 1)[:, None]
    left_out = (ranks + images.labels) % _FOLDS == folds
    left_out &= images.class_counts()[images.labels] > 1
    penalty, held_out_logits = _cross_validate(
        problem, left_out, [penalty] if penalty else _PENALTIES
    )

    share_of_class = ranks / images.class_counts()[images.labels]
    subsets = torch.stack([share_of_class < share for share in (*_CURVE_SHARES, 1)]).unique(dim=0)
    weights, biases = problem.solve(subsets, penalty)
    history = []
    for subset, weight, bias in zip(subsets, weights, biases, strict=True):
        row: dict[str, float] = {"images": int(subset.sum())}
        scored = {"train": (train[subset], images.labels[subset]), "val": (held_out, val.labels)}
        for name, (inputs, labels) in scored.items():
            if len(labels):
                scores = loss_and_accuracy(inputs @ weight + bias, labels)
                row[f"{name}_loss"], row[f"{name}_accuracy"] = scores
        history.append(row)

    net.mean.copy_(mean)
    net.deviation.copy_(deviation)
    weight = weights[-1] if basis is None else basis @ weights[-1]
    net.head.load_state_dict({"weight": weight.T, "bias": biases[-1]})
    held_out_labels = images.labels.expand_as(left_out)[left_out]
    val_logits = held_out @ weights[-1] + biases[-1]
    return FittedHead(penalty, history, held_out_logits, held_out_labels, val_logits)


@dataclass(frozen=True)
class _Softmax:
    """Multinomial logistic regression, solved for several subsets of the rows at once."""

    features: Tensor
    labels: Tensor
    classes: int

    def logits(self, weights: Tensor, biases: Tensor) -> Tensor:
        """(subsets, rows, classes), in one pass over the features."""
        joined = self.features @ weights.transpose(0, 1).flatten(1)
        return (joined.view(len(joined), *biases.shape) + biases).transpose(0, 1)

    def solve(
        self, subsets: Tensor, penalty: float, start: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Minimise mean cross-entropy + (penalty / 2) · ‖weights‖² over each subset's rows."""
        width = self.features.shape[1]
        weights, biases = start or (
            torch.zeros(len(subsets), width, self.classes),
            torch.zeros(len(subsets), self.classes),
        )
        weights, biases = weights.clone().requires_grad_(), biases.clone().requires_grad_()
        shares, labels = subsets / subsets.sum(1, keepdim=True), self.labels.expand_as(subsets)
        solver = torch.optim.LBFGS(
            [weights, biases],
            max_iter=100,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            solver.zero_grad()
            losses = F.cross_entropy(self.logits(weights, biases).mT, labels, reduction="none")
            total = (losses * shares).sum() + penalty / 2 * weights.square().sum()
            total.backward()
            return total.detach()

        solver.step(objective)
        return weights.detach(), biases.detach()


def _cross_validate(
    problem: _Softmax, left_out: Tensor, penalties: Sequence[float]
) -> tuple[float, Tensor]:
    """The penalty with the least held-out loss, and its held-out logits."""
    labels = problem.labels.expand_as(left_out)[left_out]
    if not len(labels):
        return penalties[len(penalties) // 2], torch.empty(0, problem.classes)
    solution, best = None, None
    with progress.bar("Fitting the head", len(penalties)) as advance:
        for penalty in penalties:  # from the strongest, each starting from the one before
            solution = problem.solve(~left_out, penalty, solution)
            logits = problem.logits(*solution)[left_out]
            # Calibration will mend mere underconfidence, so it must not count against a penalty.
            loss = F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()
            if best and loss > best[0]:
                break
            best = loss, penalty, logits
            advance(1)
    assert best
    return best[1:]


def _moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """A floor under the deviation keeps a nearly dead feature from being blown up."""
    deviation = features.std(0, correction=0)
    return features.mean(0), deviation.clamp_min(0.1 * deviation.mean().item() + 1e-6)

"""A softmax head on frozen features, which are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab import progress
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.data.splitting import ranks_in_class
from convnetlab.metrics import curve_point, fit_temperature
from convnetlab.nets.backbone import Transferred
from convnetlab.train.monitor import History
from convnetlab.transfer.softmax import Softmax

_PENALTIES = (1.0, 0.1, 0.01, 1e-3, 1e-4)
_FOLDS = 5
_CROSS_VALIDATE_BELOW = 2000  # with more images, one held-out fold is evidence enough
_CURVE_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


@dataclass(frozen=True)
class FittedHead:
    choice: str
    """What cross-validation chose, in words."""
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
    mean = features[: len(images)].mean(0)
    centred, centred_val = (features - mean).split([len(images), len(val)])

    ranks, counts = ranks_in_class(images, seed, "folds"), images.class_counts()[images.labels]
    folds = torch.arange(_FOLDS if len(images) < _CROSS_VALIDATE_BELOW else 1)[:, None]
    left_out = ((ranks + images.labels) % _FOLDS == folds) & (counts > 1)
    gains, penalties = _gains(centred, net.features.blocks), [penalty] if penalty else _PENALTIES
    problems, tried = {}, {}
    with progress.bar("Fitting the head", len(gains)) as advance:
        for name, gain in gains.items():
            problems[name] = Softmax(centred * gain, images.labels, len(images.classes))
            tried[name] = _cross_validate(problems[name], left_out, penalties)
            advance(1)
    name = min(tried, key=lambda name: tried[name].loss)
    problem, best = problems[name], tried[name]

    subsets = torch.stack([ranks < share * counts for share in (*_CURVE_SHARES, 1)]).unique(dim=0)
    weights, biases = problem.solve(subsets, best.penalty)
    val_logits = (centred_val * gains[name]) @ problem.expand(weights) + biases[:, None]
    history = [
        {"images": int(rows.sum())}
        | curve_point("train", on_train[rows], images.labels[rows])
        | curve_point("val", on_val, val.labels)
        for rows, on_train, on_val in zip(
            subsets, problem.logits(weights, biases), val_logits, strict=True
        )
    ]
    net.mean.copy_(mean)
    net.gain.copy_(gains[name])
    net.head.load_state_dict({"weight": problem.expand(weights)[-1].T, "bias": biases[-1]})
    choice = f"{name}, with an L2 penalty of {best.penalty:g}"
    held_out_labels = images.labels.expand_as(left_out)[left_out]
    return FittedHead(choice, history, best.logits, held_out_labels, val_logits[-1])


def _gains(centred: Tensor, blocks: int) -> dict[str, Tensor]:
    """Two ways to scale the features. Neither wins on all data."""
    variances = centred.square().mean(0)
    last = torch.arange(len(variances)) >= len(variances) * (1 - 1 / max(blocks, 1))
    floor = 0.01 * variances.mean() + 1e-12  # keeps a nearly dead feature from being blown up
    return {
        "the last layer's features on one scale": last
        / variances[last].mean().clamp_min(floor).sqrt(),
        "all features, each standardised": variances.clamp_min(floor).rsqrt(),
    }


class _Tried(NamedTuple):
    loss: float
    penalty: float
    logits: Tensor


def _cross_validate(problem: Softmax, left_out: Tensor, penalties: Sequence[float]) -> _Tried:
    """Weaken the penalty for as long as the held-out loss falls."""
    labels = problem.labels.expand_as(left_out)[left_out]
    solution, best = None, _Tried(inf, penalties[0], torch.empty(0, problem.classes))
    for penalty in penalties if len(labels) else ():
        solution = problem.solve(~left_out, penalty, solution)
        logits = problem.logits(*solution)[left_out]
        # Calibration will mend mere underconfidence, so it must not count against a penalty.
        loss = F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()
        if loss > best.loss:
            break
        best = _Tried(loss, penalty, logits)
    return best

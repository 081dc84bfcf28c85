"""Ensembles: the calibrated mean of the members' outputs, or a weighted sum of their logits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import comb

import torch
from torch import Tensor

from convnetlab.data.image_format import ImageFormat
from convnetlab.models.classifier import Classifier, Ensemble
from convnetlab.tasks.base import Task
from convnetlab.tasks.predictions import Predictions, on_shared_images
from convnetlab.training.result import FitResult
from convnetlab.training.spec import ModelSpec
from convnetlab.training.stacking import fit_stack
from convnetlab.utils.seeding import stream

_SUBSETS = 100


def fit_ensemble(
    members: Sequence[FitResult], image_format: ImageFormat, *, weighted: bool = False
) -> FitResult:
    """Join the members. Any weights, and the calibration, come from images that all held out."""
    first, shared = members[0], on_shared_images([member.held_out for member in members])
    task = first.model.task
    weights, logits = tuple[float, ...](), _mean_logits(shared)
    if weighted:
        own = torch.stack([task.to_logits(part.outputs) for part in shared])
        stack = fit_stack(task, own, shared[0].labels, shared[0].groups)
        weights, logits = tuple(stack.weights.tolist()), stack.held_out
    model = Classifier(Ensemble((member.model for member in members), weights), task, image_format)
    model.set_calibration(task.calibrate(logits, shared[0].labels))
    spec = ModelSpec(
        task=task.name,
        classes=task.classes,
        image_format=image_format,
        size=image_format.size,
        members=tuple(member.spec for member in members),
        member_weights=weights,
    )
    return FitResult(
        model.to(first.model.device).eval(),
        spec,
        replace(shared[0], outputs=task.activate(model.calibrated(logits))),
        first.history,
        torch.stack([member.class_counts for member in members]).amax(0),
        min(member.passes for member in members),
        sum(member.seconds for member in members),
        members=tuple(members),
    )


def combine_predictions(
    ensemble: Classifier, member_predictions: Sequence[Predictions]
) -> Predictions:
    """Compute an unweighted ensemble's predictions from its members' for the same images."""
    logits = ensemble.calibrated(_mean_logits(member_predictions))
    return replace(member_predictions[0], outputs=ensemble.task.activate(logits))


def accuracy_by_members(task: Task, outputs: Tensor, labels: Tensor) -> list[dict[str, float]]:
    """Compute the mean, least and greatest accuracy over the subsets of each size.

    `outputs` is (members, images, classes). Of over 100 subsets, 100 random ones stand for all.
    """
    count, generator, curve = len(outputs), stream(0, "ensemble subsets"), []
    for size in range(1, count + 1):
        if comb(count, size) <= _SUBSETS:
            subsets = torch.tensor(list(combinations(range(count), size)))
        else:
            subsets = torch.rand(_SUBSETS, count, generator=generator).argsort(1)[:, :size]
        answers = (task.decide(outputs[rows].mean(0)) for rows in subsets)
        right = [int(task.is_right(own, labels).sum()) for own in answers]
        scores = {"accuracy": sum(right) / len(right), "low": min(right), "high": max(right)}
        curve.append({"members": size} | {key: n / len(labels) for key, n in scores.items()})
    return curve


def select_greedily(held_out: Sequence[Predictions]) -> list[int]:
    """Add the member that lowers the loss most, for as long as one does (Caruana et al. 2004)."""
    likelihoods = torch.stack([own.task.likelihood(own.outputs, own.labels) for own in held_out])
    likelihoods = likelihoods.double().clamp_min(1e-12)
    chosen: list[int] = []
    best = torch.inf
    while others := [member for member in range(len(likelihoods)) if member not in chosen]:
        loss, member = min(
            (-likelihoods[[*chosen, m]].mean(0).log().mean().item(), m) for m in others
        )
        if loss >= best:
            break
        best = loss
        chosen.append(member)
    return sorted(chosen)


def _mean_logits(parts: Sequence[Predictions]) -> Tensor:
    task = parts[0].task
    return task.average([task.to_logits(part.outputs) for part in parts])

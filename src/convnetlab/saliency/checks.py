"""Sanity checks of saliency maps: deletion, insertion and weight randomisation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convnetlab.models.gradients.arguments import Classes, as_pixels, classes_to_explain
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.models.modules import copy_of
from convnetlab.saliency.maps import explain
from convnetlab.utils.seeding import stream

_POINTS = 11


@dataclass(frozen=True, eq=False)
class MapCheck:
    """The result of `check_maps`.

    Each curve is the target's mean probability as 0%, 10%, ... 100% of the pixels change.
    """

    deletion: list[float]
    """The most salient pixels turn grey first. A good map's falls faster than a random one's."""
    random_deletion: list[float]
    insertion: list[float]
    """They appear first in a grey image. A good map's curve rises faster."""
    random_insertion: list[float]
    similarity_when_randomised: float
    """The rank correlation with the map of the same net with random weights (Adebayo et al. 2018).

    Near 1, the map shows the picture, not what the model has learned.
    """


@torch.inference_mode(False)
def check_maps(
    model: nn.Module,
    images: Any,
    target: Classes = None,
    *,
    method: str = "gradient",
    **options: Any,
) -> MapCheck:
    """Test the maps that `explain` gives for the same arguments."""
    pixels = as_pixels(images)
    engine = GradientEngine(model, pixels)
    pixels = pixels.to(engine.device)
    classes = classes_to_explain(target, model, engine, pixels)
    maps = explain(model, pixels, classes, method=method, **options)
    untrained = explain(_with_shuffled_weights(model), pixels, classes, method=method, **options)
    random = torch.rand(maps.shape, generator=stream(0, "random map")).to(maps.device)
    grey = torch.full_like(pixels, 0.5)

    def curve(order: Tensor, start: Tensor, end: Tensor) -> list[float]:
        ranks = order.flatten(1).argsort(descending=True, stable=True).argsort().view_as(order)
        counts = torch.linspace(0, order[0].numel(), _POINTS).round().tolist()
        stages = (end.where(ranks[:, None] < count, start) for count in counts)
        return [
            class_score(engine.task.activate(engine.logits(x)), classes).mean().item()
            for x in stages
        ]

    return MapCheck(
        deletion=curve(maps, pixels, grey),
        random_deletion=curve(random, pixels, grey),
        insertion=curve(maps, grey, pixels),
        random_insertion=curve(random, grey, pixels),
        similarity_when_randomised=rank_correlation(maps.abs(), untrained.abs()),
    )


def rank_correlation(first: Tensor, second: Tensor) -> float:
    """Compute the mean Spearman correlation over pairs of maps. A flat map counts as zero."""
    from scipy.stats import rankdata

    ranks = [torch.from_numpy(rankdata(maps.flatten(1).cpu(), axis=1)) for maps in (first, second)]
    left, right = (values - values.mean(1, keepdim=True) for values in ranks)
    return torch.cosine_similarity(left, right).mean().item()


@torch.no_grad()
def _with_shuffled_weights(model: nn.Module) -> nn.Module:
    """Copy the model and shuffle each layer's weights, which keeps their scale."""
    shuffled, generator = copy_of(model), stream(0, "random weights")
    for weight in (parameter for parameter in shuffled.parameters() if parameter.ndim > 1):
        order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
        weight.copy_(weight.flatten()[order].view(weight.shape))
    return shuffled

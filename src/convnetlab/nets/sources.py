"""What all sources of features share: their settings, and the new output layer."""

from typing import Literal, Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from convnetlab.classifier import Classifier, evaluating
from convnetlab.nets.base import Head, Net, Shape
from convnetlab.nets.heads import Kernel, Neighbours
from convnetlab.pixels import Size, channels_last, resize, size_of, with_channels

RUN_PREFIX = "run:"

HeadKind = Literal["softmax", "svm", "rbf", "knn"]
Groups = dict[str, list[Tensor]]
"""Features by the name of the view that first includes them. Each view includes those after it."""

LAST, BLOCKS, ALL = "the last layer", "the last blocks", "early and late layers"


class Source(Net):
    model: str
    head: HeadKind = "softmax"
    head_penalty: NonNegativeFloat = 0
    """The L2 penalty of a softmax or SVM head. Zero leaves the choice to cross-validation."""
    neighbours: NonNegativeInt = 0
    """The k of a kNN head. Zero leaves the choice to cross-validation."""
    feature_blocks: PositiveInt = 4
    """How many blocks or stages may give features. With 1, only the last layer does."""
    finetune: bool = False
    """Train the source too, once the output layer is fitted."""
    finetune_layers: NonNegativeInt = 0
    """Only so many of its last convolutions and dense layers. Zero means all."""

    @property
    def is_trained(self) -> bool:
        return True


class EarlierRun(Source):
    @property
    def folder(self) -> str:
        return self.model.removeprefix(RUN_PREFIX)


class Features(nn.Module):
    """From pixels to one vector an image."""

    is_trained = True

    def groups(self, pixels: Tensor) -> Groups:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Batch statistics stay: new ones would pull the features from under the head."""
        for layer in super().train(mode).modules():
            if self.is_trained and getattr(layer, "track_running_stats", False):
                layer.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([part for parts in self.groups(pixels).values() for part in parts], 1)


class RunFeatures(Features):
    """A net of our own without its output layer: the last hidden layer, and earlier maps."""

    def __init__(self, source: Classifier, blocks: int) -> None:
        super().__init__()
        self.channels, self.window, self.blocks = (
            source.format.channels,
            source.framing.window,
            blocks,
        )
        *layers, last = _in_sequence(source.net)
        for parameter in last.held_still if isinstance(last, Transferred) else ():
            parameter.requires_grad_()
        self.layers = nn.ModuleList(
            [*layers, last.features] if isinstance(last, Transferred) else layers
        )

    def groups(self, pixels: Tensor) -> Groups:
        values = channels_last(resize(with_channels(pixels, self.channels), self.window))
        stages: dict[Size, Tensor] = {}
        for layer in self.layers:
            if isinstance(layer, Features):
                return layer.groups(values)
            values = layer(values)
            if values.ndim == 4:
                stages[size_of(values)] = values
        return {ALL: pooled(list(stages.values()), self.blocks), LAST: [values]}


class Transferred(nn.Module):
    """Features, centred and scaled, and the output layer."""

    mean: Tensor
    gain: Tensor

    def __init__(self, features: Features, shape: Shape, classes: int, head: HeadKind) -> None:
        super().__init__()
        self.features, self.held_still = features, list[nn.Parameter]()
        with torch.no_grad(), evaluating(features):
            groups = features.groups(torch.zeros(1, *shape))
        width, self.views = 0, dict[str, int]()
        """For each view, how many of the last features it has."""
        for name, parts in reversed(groups.items()):
            if parts:
                width = self.views[name] = width + sum(part.shape[1] for part in parts)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        with_examples = {"knn": Neighbours, "rbf": Kernel}.get(head)
        self.head: nn.Module = with_examples(classes) if with_examples else Head(width, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def classify(self, features: Tensor) -> Tensor:
        return self.head((features - self.mean) * self.gain)

    def freeze_all_but(self, count: int) -> None:
        """Leave trainable the source's last `count` layers with weights, and all that follows."""
        modules = list(self.features.modules())
        places = [n for n, layer in enumerate(modules) if isinstance(layer, nn.Conv2d | nn.Linear)]
        for layer in modules[: places[-count]] if 0 < count < len(places) else ():
            self.held_still += (p for p in layer.parameters(recurse=False) if p.requires_grad)
        for parameter in self.held_still:
            parameter.requires_grad_(False)


def transferred_in(model: nn.Module) -> Transferred | None:
    return next((module for module in model.modules() if isinstance(module, Transferred)), None)


def pooled(stages: list[Tensor], blocks: int) -> list[Tensor]:
    """The mean and the maximum of each map, in the last stages. A maximum keeps a small detail."""
    kept = stages[-blocks:] if blocks > 1 else []
    return [summary for maps in kept for summary in (maps.mean((2, 3)), maps.amax((2, 3)))]


def _in_sequence(net: nn.Module) -> list[nn.Module]:
    if type(net) is not nn.Sequential:
        return [net]
    return [layer for child in net for layer in _in_sequence(child)]

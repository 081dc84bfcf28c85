"""What all backbones share: their settings, their features and the new head."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from convnetlab.models.backbones.heads import Kernel, Neighbours
from convnetlab.models.backbones.patches import PatchPooling
from convnetlab.models.classifier import Classifier
from convnetlab.models.modules import evaluating
from convnetlab.models.nets.base import Architecture, Head, Shape
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import size_of

HeadKind = Literal["softmax", "svm", "rbf", "knn", "patches"]
FeatureGroups = dict[str, list[Tensor]]
"""Features by the name of the view that first includes them. Each view includes those after it."""

LAST, BLOCKS, ALL = "the last layer", "the last blocks", "early and late layers"
MAPS = "maps"
"""Not a view: the key of whole maps (N, C, H, W) from a few depths, all on one grid."""

_LARGEST_IN_FP16 = 65504


class Backbone(Architecture):
    """A source of pretrained features. Its fields are settings of a recipe."""

    prefix: ClassVar[str]
    """How the names of its models start."""

    model: str
    head: HeadKind = "softmax"
    head_penalty: NonNegativeFloat = 0
    """The L2 penalty of a softmax or SVM head. Zero leaves the choice to cross-validation."""
    neighbours: NonNegativeInt = 0
    """The k of a kNN head. Zero leaves the choice to cross-validation."""
    feature_blocks: PositiveInt = 4
    """How many blocks or stages may give features. With 1, only the last layer does."""
    finetune: bool = False
    """Train the backbone too, once the output layer is fitted."""
    finetune_layers: NonNegativeInt = 0
    """Only so many of its last convolutions and dense layers. Zero means all."""

    @property
    def is_trained(self) -> bool:
        return True

    def needs_download(self) -> bool:
        """Say whether building it would have to fetch weights."""
        return False

    def embed_names(self, classes: Sequence[str]) -> Tensor | None:
        """Place class names among the last features, (classes, width), if this backbone can."""
        return None

    def extractor(
        self, shape: Shape, source: Classifier | None, *, load_weights: bool
    ) -> "FeatureExtractor":
        """Build the net without its head. Without `load_weights`, a stored run will fill it."""
        raise NotImplementedError

    def build(
        self,
        shape: Shape,
        classes: int,
        source: Classifier | None = None,
        *,
        load_weights: bool = False,
    ) -> nn.Module:
        """Build the extractor and a new head. `source` is the model of the run that it names."""
        features = self.extractor(shape, source, load_weights=load_weights)
        try:
            net = TransferNet(features, shape, classes, self.head)
        except (RuntimeError, AssertionError) as error:
            size = f"{shape.height}×{shape.width}"
            raise InputError(
                f"{self.model} fails at {size} pixels ({error}). Set another size."
            ) from error
        net.freeze_all_but(self.finetune_layers)
        return net


class FeatureExtractor(nn.Module):
    """A module that maps pixels to one feature vector for each image."""

    is_trained = True
    keeps_maps = False
    """Whether the vector starts with the `MAPS`."""

    def groups(self, pixels: Tensor) -> FeatureGroups:
        """Compute the features, grouped by the depth of the layers that give them."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep pretrained batch statistics: the head was fitted with them."""
        for layer in super().train(mode).modules():
            if self.is_trained and getattr(layer, "track_running_stats", False):
                layer.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        groups = self.groups(pixels)
        maps = groups.pop(MAPS, [])
        features = [part for parts in groups.values() for part in parts]
        if not self.keeps_maps:
            return torch.cat(features, 1)
        row = torch.cat([*(values.movedim(1, 3).flatten(1) for values in maps), *features], 1)
        return row.float().clamp(-_LARGEST_IN_FP16, _LARGEST_IN_FP16)  # as which it is cached


class TransferNet(nn.Module):
    """A feature extractor, the centring and scaling of its features, and the output layer."""

    mean: Tensor
    gain: Tensor

    def __init__(
        self, features: FeatureExtractor, shape: Shape, classes: int, head: HeadKind
    ) -> None:
        super().__init__()
        self.features, self.frozen_parameters = features, list[nn.Parameter]()
        with torch.no_grad(), evaluating(features):
            groups = features.groups(torch.zeros(1, *shape))
        maps, width, self.views = groups.pop(MAPS, []), 0, dict[str, int]()
        """For each view, how many of the last features it has."""
        for name, parts in reversed(groups.items()):
            if parts:
                width = self.views[name] = width + sum(part.shape[1] for part in parts)
        self.pooling: nn.Module = nn.Identity()
        if head == "patches":
            if not maps:
                raise InputError("head=patches needs a backbone with maps or patch tokens.")
            features.keeps_maps = True
            self.pooling = PatchPooling([Shape(*values.shape[1:]) for values in maps])
            row = torch.zeros(1, width + sum(values.numel() for values in maps))
            width = self.pooling(row).shape[1]
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        example_head = {"knn": Neighbours, "rbf": Kernel}.get(head)
        self.head: nn.Module = example_head(classes) if example_head else Head(width, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def classify(self, features: Tensor) -> Tensor:
        return self.head((self.pooling(features) - self.mean) * self.gain)

    def freeze_all_but(self, count: int) -> None:
        """Freeze the backbone up to its last `count` layers with weights. Zero freezes nothing."""
        modules = list(self.features.modules())
        places = [n for n, layer in enumerate(modules) if isinstance(layer, nn.Conv2d | nn.Linear)]
        for layer in modules[: places[-count]] if 0 < count < len(places) else ():
            own = layer.parameters(recurse=False)
            self.frozen_parameters += (p for p in own if p.requires_grad)
        for parameter in self.frozen_parameters:
            parameter.requires_grad_(False)


def find_transfer_net(model: nn.Module) -> TransferNet:
    return next(module for module in model.modules() if isinstance(module, TransferNet))


def pooled(stages: list[Tensor], blocks: int) -> list[Tensor]:
    """Take the mean and the maximum of each map in the last stages. Maxima keep small details."""
    kept = stages[-blocks:] if blocks > 1 else []
    return [summary for maps in kept for summary in (maps.mean((2, 3)), maps.amax((2, 3)))]


def middle_maps(stages: list[Tensor]) -> list[Tensor]:
    """Take the maps of a ConvNet's two stages before the last, on the grid of the later one."""
    *earlier, later = stages[-3:-1] or stages
    return [*(F.interpolate(maps, size_of(later), mode="bilinear") for maps in earlier), later]

"""The net of an earlier run, as a backbone."""

from torch import Tensor, nn

from convnetlab.models.backbones.base import (
    ALL,
    LAST,
    MAPS,
    Backbone,
    FeatureExtractor,
    FeatureGroups,
    TransferNet,
    middle_maps,
    pooled,
)
from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.base import Shape
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, channels_last, resize, size_of, with_channels


class RunBackbone(Backbone):
    """The backbone `run:FOLDER`, which takes its net from a stored run."""

    prefix = "run:"

    @property
    def folder(self) -> str:
        return self.model.removeprefix(self.prefix)

    def extractor(
        self, shape: Shape, source: Classifier | None, *, load_weights: bool
    ) -> FeatureExtractor:
        if source is None:
            raise InputError("The record of this run lacks its source.")
        return RunFeatures(source, self.feature_blocks)


class RunFeatures(FeatureExtractor):
    """An earlier run's net without its output layer: the last hidden layer, and earlier maps."""

    def __init__(self, source: Classifier, blocks: int) -> None:
        super().__init__()
        self.channels, self.window, self.blocks = (
            source.format.channels,
            source.view_config.window,
            blocks,
        )
        *layers, last = _flatten_sequential(source.net)
        for parameter in last.frozen_parameters if isinstance(last, TransferNet) else ():
            parameter.requires_grad_()
        self.layers = nn.ModuleList(
            [*layers, last.features] if isinstance(last, TransferNet) else layers
        )

    def groups(self, pixels: Tensor) -> FeatureGroups:
        values = channels_last(resize(with_channels(pixels, self.channels), self.window))
        stages: dict[Size, Tensor] = {}
        for layer in self.layers:
            if isinstance(layer, FeatureExtractor):
                return layer.groups(values)
            values = layer(values)
            if values.ndim == 4:
                stages[size_of(values)] = values
        maps = list(stages.values())
        return {MAPS: maps and middle_maps(maps), ALL: pooled(maps, self.blocks), LAST: [values]}


def _flatten_sequential(net: nn.Module) -> list[nn.Module]:
    if type(net) is not nn.Sequential:
        return [net]
    return [layer for child in net for layer in _flatten_sequential(child)]

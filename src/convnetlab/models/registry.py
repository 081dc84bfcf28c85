"""The architectures that a recipe's `model` can name."""

from convnetlab.models.backbones.base import Backbone
from convnetlab.models.backbones.earlier_run import RunBackbone
from convnetlab.models.backbones.image_text import ImageTextBackbone
from convnetlab.models.backbones.timm import TimmBackbone
from convnetlab.models.nets.base import Architecture
from convnetlab.models.nets.classic import MLP, LeNet
from convnetlab.models.nets.custom import Custom
from convnetlab.models.nets.fastnet import FastNet
from convnetlab.models.nets.multistage import MultiStage
from convnetlab.utils.errors import unknown

NETS: dict[str, type[Architecture]] = {
    "fastnet": FastNet,
    "mlp": MLP,
    "lenet": LeNet,
    "fivelayer": LeNet,
    "multistage": MultiStage,
    "custom": Custom,
}

BACKBONE_SOURCES: tuple[type[Backbone], ...] = (TimmBackbone, ImageTextBackbone, RunBackbone)
"""Where pretrained weights can come from. Each has a `prefix`, as in `timm/NAME`."""


def architecture_named(model: str) -> type[Architecture]:
    """Look up the class of the net or backbone that a recipe's `model` names."""
    for source in BACKBONE_SOURCES:
        if model.startswith(source.prefix):
            return source
    if model not in NETS:
        names = [name for name in NETS if name != "custom"]
        raise unknown("model", model, [*names, "timm/NAME", "a run's folder"])
    return NETS[model]

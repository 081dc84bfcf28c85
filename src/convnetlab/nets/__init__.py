"""Architectures, and the layers that they are made of."""

from convnetlab.errors import unknown
from convnetlab.nets.backbone import PREFIX, Timm
from convnetlab.nets.base import Net
from convnetlab.nets.classic import MLP, LeNet
from convnetlab.nets.custom import Custom
from convnetlab.nets.fastnet import FastNet
from convnetlab.nets.multistage import MultiStage

NETS: dict[str, type[Net]] = {
    "fastnet": FastNet,
    "mlp": MLP,
    "lenet": LeNet,
    "fivelayer": LeNet,
    "multistage": MultiStage,
    "custom": Custom,
}


def net_named(model: str) -> type[Net]:
    if model.startswith(PREFIX):
        return Timm
    if model not in NETS:
        raise unknown("model", model, [*(name for name in NETS if name != "custom"), "timm/NAME"])
    return NETS[model]

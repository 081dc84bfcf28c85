"""Architectures, and the layers that they are made of."""

from convnetlab.errors import unknown
from convnetlab.nets.backbone import PREFIX, Timm
from convnetlab.nets.base import Net
from convnetlab.nets.classic import MLP, LeNet
from convnetlab.nets.custom import Custom
from convnetlab.nets.fastnet import FastNet
from convnetlab.nets.multistage import MultiStage
from convnetlab.nets.sources import RUN_PREFIX, EarlierRun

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
    if model.startswith(RUN_PREFIX):
        return EarlierRun
    if model not in NETS:
        names = [name for name in NETS if name != "custom"]
        raise unknown("model", model, [*names, "timm/NAME", "a run's folder"])
    return NETS[model]

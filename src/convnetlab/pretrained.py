"""Published classifiers, used as they are."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from convnetlab.classifier import Classifier
from convnetlab.data.imageformat import ImageFormat
from convnetlab.errors import InputError
from convnetlab.files import StrPath, as_path
from convnetlab.nets.backbone import PREFIX, create, standardise_for


def is_pretrained_name(run: StrPath) -> bool:
    return isinstance(run, str) and run.startswith(PREFIX) and not as_path(run).exists()


def load_pretrained(name: str) -> Classifier:
    with torch.random.fork_rng([]):
        net = create(name, pretrained=True).to(memory_format=torch.channels_last)
    if not net.num_classes:
        raise InputError(f"{name} has no output layer. Give it one: fit DATA --model {name}")
    _, height, width = net.pretrained_cfg["input_size"]
    image_format = ImageFormat(height=height, width=width, resize="crop")
    whole = nn.Sequential(standardise_for(net), net)
    return Classifier(whole, _class_names(net), image_format).eval()


def _class_names(net: Any) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset(net)):
        return [str(number) for number in range(net.num_classes)]
    info = ImageNetInfo(subset)
    names = [info.index_to_description(number).split(",")[0] for number in range(net.num_classes)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]

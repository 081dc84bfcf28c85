"""Published classifiers, used as they are."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from convnetlab.data.image_format import CentreCrop, ImageFormat, Resize
from convnetlab.models.backbones.timm import PREFIX, create, standardise_for
from convnetlab.models.classifier import Classifier
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path


def is_pretrained_name(run: StrPath) -> bool:
    """Tell whether `run` is a name like `timm/NAME`, and not an existing path."""
    return isinstance(run, str) and run.startswith(PREFIX) and not as_path(run).exists()


def load_pretrained(name: str) -> Classifier:
    """Load a timm model with its published head, class names and preprocessing."""
    with torch.random.fork_rng([]):
        net = create(name, pretrained=True).to(memory_format=torch.channels_last)
    if not net.num_classes:
        raise InputError(f"{name} has no output layer. Give it one: fit DATA --model {name}")
    standardised = nn.Sequential(standardise_for(net), net)
    task = SingleLabel(tuple(_class_names(net)))
    return Classifier(standardised, task, _published_format(net)).eval()


def _published_format(net: Any) -> ImageFormat:
    """Build the format that reads files as timm's own transform for this model does."""
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(net)
    _, height, width = config["input_size"]
    resize: Resize = "stretch" if config["crop_mode"] == "squash" else "crop"
    crop = CentreCrop(fraction=config["crop_pct"], interpolation=config["interpolation"])
    return ImageFormat(
        height=height, width=width, resize=resize, centre_crop=crop, whole_files=True
    )


def _class_names(net: Any) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset(net)):
        return [str(number) for number in range(net.num_classes)]
    info = ImageNetInfo(subset)
    names = [info.index_to_description(number).split(",")[0] for number in range(net.num_classes)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]

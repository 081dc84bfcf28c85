"""Any timm model, as a source of features with a new output layer."""

import logging
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from convnetlab.errors import InputError, unknown
from convnetlab.files import as_path
from convnetlab.nets.base import Head, Net, Shape
from convnetlab.nets.normalisation import Standardise
from convnetlab.pixels import Size

PREFIX = "timm/"

# DINOv2 was trained at 518 pixels, but its features lose little at a fraction of that cost.
_DINO_SIDES = 154, 196


class Timm(Net):
    model: str
    pretrained: bool = True
    weights: str = ""
    """A safetensors file to start from, instead of the published weights."""
    finetune: bool = False
    """Train the whole net, once the output layer is fitted."""
    feature_blocks: PositiveInt = 4
    """How many of a vision transformer's last blocks give features."""
    head_penalty: NonNegativeFloat = 0
    """The L2 penalty of the output layer. Zero leaves the choice to cross-validation."""

    def natural_size(self, size: Size) -> Size:
        if "dinov2" in self.model:
            side = _DINO_SIDES[min(size) >= _DINO_SIDES[1]]
            return side, side
        native = published_settings(self.model).get("input_size", (3, 224, 224))[1:]
        return tuple(native) if self.pretrained else size

    def build(self, shape: Shape, classes: int, *, load_weights: bool = False) -> nn.Module:
        options: dict[str, Any] = {"num_classes": 0}
        if published_settings(self.model).get("fixed_input_size"):
            options["img_size"] = shape[1:]
        if load_weights and self.weights:
            path = as_path(self.weights)
            if path.suffix != ".safetensors" or not path.is_file():
                raise InputError(f"The weights must be a .safetensors file, and {path} is none.")
            options["pretrained_cfg_overlay"] = {"file": str(path)}
        backbone = create(self.model, pretrained=load_weights and self.pretrained, **options)
        features = Features(backbone, self.feature_blocks)
        try:
            with torch.no_grad():
                width = features.eval()(torch.zeros(1, *shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            size = f"{shape.height}×{shape.width}"
            raise InputError(
                f"{self.model} fails at {size} pixels ({error}). Set another size."
            ) from error
        return Transferred(features, width, classes)


class Features(nn.Module):
    """A backbone's pooled last layer; of a ViT, each last block's class token and mean patch."""

    def __init__(self, backbone: Any, blocks: int) -> None:
        super().__init__()
        self.standardise = standardise_for(backbone)
        self.backbone = backbone
        has_tokens = type(backbone).__name__ == "VisionTransformer" and backbone.has_class_token
        self.blocks = min(blocks, len(backbone.blocks)) if has_tokens else 0

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = self.standardise(pixels)  # which also spreads grey over three channels
        if not self.blocks:
            return self.backbone(inputs)
        outputs = self.backbone.forward_intermediates(
            inputs,
            indices=self.blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat([torch.cat([first[:, 0], rest.mean(1)], 1) for rest, first in outputs], 1)


class Transferred(nn.Module):
    """Features, centred and scaled, and the output layer."""

    mean: Tensor
    gain: Tensor

    def __init__(self, features: Features, width: int, classes: int) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.head = Head(width, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head((self.features(pixels) - self.mean) * self.gain)


def standardise_for(backbone: Any) -> Standardise:
    return Standardise(list(backbone.pretrained_cfg["mean"]), list(backbone.pretrained_cfg["std"]))


def published_settings(model: str) -> dict[str, Any]:
    """timm's record of a model. Only its own names pass, so a run cannot name a path or URL."""
    import timm

    name = model.removeprefix(PREFIX)
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        raise unknown("timm model", name, known)
    settings = timm.get_pretrained_cfg(name)
    return settings.to_dict() if settings else {}


def create(model: str, *, pretrained: bool, **options: Any) -> Any:
    import timm
    from huggingface_hub import try_to_load_from_cache

    name, hub_id = model.removeprefix(PREFIX), published_settings(model).get("hf_hub_id")
    if not pretrained:
        return timm.create_model(name, **options)
    if hub_id and isinstance(cached := try_to_load_from_cache(hub_id, "model.safetensors"), str):
        options.setdefault("pretrained_cfg_overlay", {"file": cached})  # spares asking the hub
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # each library on the way has errors of its own
        raise InputError(
            f"Cannot load the weights of {model} ({str(error).strip().partition(chr(10))[0]}). "
            "Connect to the internet once, give their file with --set weights=FILE.safetensors, "
            "or train from scratch with --model fastnet."
        ) from error

"""Any timm model, as a source of features with a new output layer."""

import logging
from typing import Any

from torch import Tensor

from convnetlab.models.backbones import hub
from convnetlab.models.backbones.base import (
    ALL,
    BLOCKS,
    LAST,
    Backbone,
    FeatureExtractor,
    FeatureGroups,
    pooled,
)
from convnetlab.models.backbones.catalogue import download_terms
from convnetlab.models.classifier import Classifier
from convnetlab.models.inference.packing import unfuse_attention
from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.normalisation import Standardise
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError, UnavailableError, unknown
from convnetlab.utils.files import as_path
from convnetlab.utils.pixels import Size

logger = logging.getLogger(__name__)

PREFIX = "timm/"

# DINOv2 was trained at 518 pixels, but its features lose little at a fraction of that cost.
_DINO_SIDES = 154, 196


class TimmBackbone(Backbone):
    """The backbone `timm/NAME`."""

    prefix = PREFIX

    pretrained: bool = True
    weights: str = ""
    """A safetensors file to start from, instead of the published weights."""

    @property
    def is_trained(self) -> bool:
        return self.pretrained

    def natural_size(self, size: Size) -> Size:
        if "dinov2" in self.model:
            side = _DINO_SIDES[min(size) >= _DINO_SIDES[1]]
            return side, side
        native = published_settings(self.model).get("input_size", (3, 224, 224))[1:]
        return tuple(native) if self.pretrained else size

    def extractor(
        self, shape: Shape, source: Classifier | None, *, load_weights: bool
    ) -> FeatureExtractor:
        options: dict[str, Any] = {"num_classes": 0}
        if published_settings(self.model).get("fixed_input_size"):
            options["img_size"] = shape[1:]
        if load_weights and self.weights:
            path = as_path(self.weights)
            if path.suffix != ".safetensors" or not path.is_file():
                raise InputError(f"The weights must be a .safetensors file, and {path} is none.")
            options["pretrained_cfg_overlay"] = {"file": str(path)}
        backbone = create(self.model, pretrained=load_weights and self.pretrained, **options)
        # Not in fp32, where plain products round by their address, and so by an image's place in
        # its batch.
        if (hardware := Hardware.choose()).device.type == "cpu" and hardware.bf16:
            unfuse_attention(backbone)
        return TimmFeatures(backbone, self.feature_blocks, is_trained=self.pretrained)


class TimmFeatures(FeatureExtractor):
    def __init__(self, backbone: Any, blocks: int, *, is_trained: bool) -> None:
        super().__init__()
        self.standardise = standardise_for(backbone)
        self.backbone, self.blocks = backbone, blocks if is_trained else 1
        self.is_trained = is_trained
        self.has_tokens = (
            type(backbone).__name__ == "VisionTransformer" and backbone.has_class_token
        )

    def groups(self, pixels: Tensor) -> FeatureGroups:
        inputs = self.standardise(pixels)  # which also spreads grey over three channels
        if self.has_tokens:
            return self._of_tokens(inputs)
        if self.blocks == 1 or not hasattr(self.backbone, "forward_intermediates"):
            return {LAST: [self.backbone(inputs)]}
        last, stages = self.backbone.forward_intermediates(inputs, indices=None)
        by_size = {maps.shape[2:]: maps for maps in stages}
        earlier = pooled(list(by_size.values()), self.blocks)
        return {ALL: earlier, LAST: [self.backbone.forward_head(last, pre_logits=True)]}

    def _of_tokens(self, inputs: Tensor) -> FeatureGroups:
        """Take the class token and mean patch of the last blocks, and of each quarter of the depth.

        The quarters also give the maximum over their patches.
        """
        depth = len(self.backbone.blocks)
        late = range(max(0, depth - self.blocks), depth)
        quarters = {(depth * n - 1) // 4 for n in (1, 2, 3, 4)} if self.blocks > 1 else set()
        indices = sorted({*late, *quarters})
        outputs = self.backbone.forward_intermediates(
            inputs,
            indices=indices,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        groups: FeatureGroups = {ALL: [], BLOCKS: [], LAST: []}
        for index, (patches, first) in zip(indices, outputs, strict=True):
            view = LAST if index == depth - 1 else BLOCKS if index in late else ALL
            groups[view] += first[:, 0], patches.mean(1)
            if index in quarters:
                groups[ALL].append(patches.amax(1))
        return groups


def standardise_for(backbone: Any) -> Standardise:
    """Build the input normalisation that a timm model was trained with."""
    return Standardise(list(backbone.pretrained_cfg["mean"]), list(backbone.pretrained_cfg["std"]))


def published_settings(model: str) -> dict[str, Any]:
    """Look up timm's config of a model. Only its names pass, so a run cannot name a path or URL."""
    import timm

    name = model.removeprefix(PREFIX)
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        raise unknown("timm model", name, known)
    settings = timm.get_pretrained_cfg(name)
    return settings.to_dict() if settings else {}


def create(model: str, *, pretrained: bool, **options: Any) -> Any:
    """Create a timm model. If `pretrained`, its weights come from a file, the cache or the hub."""
    import timm

    name, hub_id = model.removeprefix(PREFIX), published_settings(model).get("hf_hub_id")
    if not pretrained:
        return timm.create_model(name, **options)
    try:
        if hub_id and "pretrained_cfg_overlay" not in options:
            if cached := hub.cached_weights(hub_id):
                options["pretrained_cfg_overlay"] = {"file": cached}  # spares asking the hub
            else:
                logger.info(f"Downloading the weights of {hub_id}{download_terms(model)}")
                hub.check_reachable(hub_id)
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # each library on the way has errors of its own
        raise UnavailableError(
            f"Cannot load the weights of {model} ({str(error).strip().partition(chr(10))[0]}). "
            "Connect to the internet once, give their file with --set weights=FILE.safetensors, "
            "or train from scratch with --model fastnet."
        ) from error

"""Any timm model, as a source of features with a new output layer."""

import re
from typing import Any

from torch import Tensor

from convnetlab.models.backbones import hub
from convnetlab.models.backbones.base import (
    ALL,
    BLOCKS,
    LAST,
    MAPS,
    Backbone,
    FeatureExtractor,
    FeatureGroups,
    middle_maps,
    pooled,
)
from convnetlab.models.backbones.catalogue import download_terms
from convnetlab.models.classifier import Classifier
from convnetlab.models.inference.packing import unfuse_attention
from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.normalisation import Standardise
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.files import as_path
from convnetlab.utils.pixels import Size, size_of

PREFIX = "timm/"

# DINOv2 was trained at 518 pixels, but its features lose little at a fraction of that cost.
_DINO_SIDES = 154, 196
_CONVNET_GRID = 16


class TimmBackbone(Backbone):
    """The backbone `timm/NAME`."""

    prefix = PREFIX

    pretrained: bool = True
    weights: str = ""
    """A safetensors file to start from, instead of the published weights."""

    @property
    def is_trained(self) -> bool:
        return self.pretrained

    @property
    def size_step(self) -> int:
        patch = re.search(r"patch(\d+)", self.model)
        return int(patch[1]) if patch else _CONVNET_GRID

    def natural_size(self, size: Size) -> Size:
        if "dinov2" in self.model:
            side = _DINO_SIDES[min(size) >= _DINO_SIDES[1]]
            return side, side
        native = published_settings(self.model).get("input_size", (3, 224, 224))[1:]
        return tuple(native) if self.pretrained else size

    def needs_download(self) -> bool:
        hub_id = published_settings(self.model).get("hf_hub_id")
        if not (hub_id and self.pretrained) or self.weights:
            return False
        return not hub.cached_weights(hub_id)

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
        return TimmFeatures(backbone, self.feature_blocks, is_trained=self.pretrained)


class TimmFeatures(FeatureExtractor):
    def __init__(self, backbone: Any, blocks: int, *, is_trained: bool) -> None:
        super().__init__()
        # Not in fp32, where plain products round by their address, and so by an image's place in
        # its batch.
        if (hardware := Hardware.choose()).device.type == "cpu" and hardware.bf16:
            unfuse_attention(backbone)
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
        by_size = list({maps.shape[2:]: maps for maps in stages}.values())
        return {
            MAPS: middle_maps(by_size),
            ALL: pooled(by_size, self.blocks),
            LAST: [self.backbone.forward_head(last, pre_logits=True)],
        }

    def _of_tokens(self, inputs: Tensor) -> FeatureGroups:
        """Take the class token and mean patch of the last blocks, and of each quarter of the depth.

        The quarters also give the maximum over their patches, and the last three their maps.
        """
        depth = len(self.backbone.blocks)
        late = range(max(0, depth - self.blocks), depth)
        quarters = [(depth * n - 1) // 4 for n in (1, 2, 3, 4)] if self.blocks > 1 else []
        indices = sorted({*late, *quarters})
        outputs = self.backbone.forward_intermediates(
            inputs,
            indices=indices,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        grid = self.backbone.patch_embed.dynamic_feat_size(size_of(inputs))
        groups: FeatureGroups = {MAPS: [], ALL: [], BLOCKS: [], LAST: []}
        for index, output in zip(indices, outputs, strict=True):
            patches, first = output if self.backbone.has_class_token else (output, None)
            if first is not None:
                view = LAST if index == depth - 1 else BLOCKS if index in late else ALL
                groups[view] += first[:, 0], patches.mean(1)
            else:
                groups[BLOCKS if index in late else ALL].append(patches.mean(1))
            if index in quarters:
                groups[ALL].append(patches.amax(1))
            if index in quarters[1:]:
                groups[MAPS].append(patches.unflatten(1, grid).movedim(3, 1))
        # Without a class token, the net's own pooling sums up the last block.
        groups[LAST] = groups[LAST] or [self.backbone.forward_head(patches, pre_logits=True)]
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
    with hub.loading_weights(model):
        if hub_id and "pretrained_cfg_overlay" not in options:
            if cached := hub.cached_weights(hub_id):
                options["pretrained_cfg_overlay"] = {"file": cached}  # spares asking the hub
            else:
                hub.announce_download(hub_id, download_terms(model))
        return timm.create_model(name, pretrained=True, **options)

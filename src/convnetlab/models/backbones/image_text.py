"""An image-text model as a backbone: its features can be compared with the classes' names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from convnetlab.models.backbones import hub
from convnetlab.models.backbones.base import Backbone, FeatureExtractor
from convnetlab.models.backbones.catalogue import download_terms
from convnetlab.models.backbones.timm import TimmFeatures, create
from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.base import Shape
from convnetlab.utils.pixels import Size

_IMAGE_HALF = "vit_base_patch16_siglip_224.webli"
_WEIGHTS_FILE, _TOKENIZER = "open_clip_model.safetensors", "tokenizer.json"
_PATCH, _NATIVE_SIDE = 16, 224
_PADDING_TOKEN, _PROMPTS_AT_ONCE = 1, 32


class ImageTextBackbone(Backbone):
    """SigLIP (Zhai et al. 2023). Only its image half becomes part of a model."""

    prefix = "open_clip/"

    model: Literal["open_clip/ViT-B-16-SigLIP"]
    weights: str = ""
    """A copy of the published file to start from, with its `tokenizer.json` beside it."""
    class_names: bool = True
    """Let the `patches` head use what the classes' names mean."""

    @property
    def size_step(self) -> int:
        return _PATCH

    def natural_size(self, size: Size) -> Size:
        return _NATIVE_SIDE, _NATIVE_SIDE

    def needs_download(self) -> bool:
        at_hand = (hub.cached_weights(self._hub_id, [name]) for name in (_WEIGHTS_FILE, _TOKENIZER))
        return not (self.weights or all(at_hand))

    def extractor(
        self, shape: Shape, source: Classifier | None, *, load_weights: bool
    ) -> FeatureExtractor:
        options = {"pretrained_cfg_overlay": {"file": self._weights_file()}} if load_weights else {}
        net = create(
            _IMAGE_HALF, pretrained=load_weights, num_classes=0, img_size=shape[1:], **options
        )
        features = TimmFeatures(net, self.feature_blocks, is_trained=True)
        features.has_tokens = True
        return features

    def embed_names(self, classes: Sequence[str]) -> Tensor | None:
        prompts = [f"a photo of a {as_words(name)}" for name in classes]
        differ_in_words = len({re.sub(r"[\d ]", "", prompt) for prompt in prompts}) > 1
        return self._embed_text(prompts) if self.class_names and differ_in_words else None

    @property
    def _name(self) -> str:
        return self.model.removeprefix(self.prefix)

    @property
    def _hub_id(self) -> str:
        return f"timm/{self._name}"

    def _weights_file(self) -> str:
        with hub.loading_weights(self.model):
            terms = download_terms(self.model)
            return self.weights or hub.fetch(self._hub_id, _WEIGHTS_FILE, terms)

    @torch.no_grad()
    def _embed_text(self, prompts: Sequence[str]) -> Tensor:
        """Run the text half on the prompts, and return vectors of length 1."""
        import open_clip
        from tokenizers import Tokenizer

        config = open_clip.get_model_config(self._name)
        with torch.device("meta"):  # so that the image half takes no time or memory
            halves = (config[key] for key in ("embed_dim", "vision_cfg", "text_cfg"))
            net = open_clip.CustomTextCLIP(*halves).text.eval()
        with hub.loading_weights(self.model), safe_open(self._weights_file(), "pt") as file:
            stored = {key: file.get_tensor(f"text.{key}") for key in net.state_dict()}
            net.load_state_dict(stored, assign=True)
            path = (
                Path(self.weights).with_name(_TOKENIZER)
                if self.weights
                else hub.fetch(self._hub_id, _TOKENIZER)
            )
            tokenizer = Tokenizer.from_file(str(path)).compile()
        tokens = torch.full((len(prompts), net.context_length), _PADDING_TOKEN)
        for row, prompt in zip(tokens, prompts, strict=True):
            ids = tokenizer.encode(prompt).ids[: len(row)]
            row[: len(ids)] = torch.tensor(ids)
        return F.normalize(torch.cat([net(some) for some in tokens.split(_PROMPTS_AT_ONCE)]))


def as_words(name: str) -> str:
    """Spell a class's name as the text half learned words: apart, and in lower case.

    >>> as_words("GrannySmith_apple")
    'granny smith apple'
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().strip()

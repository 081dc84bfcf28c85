import open_clip
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from convnetlab.models.backbones.image_text import ImageTextBackbone

NAME = "open_clip/ViT-B-16-SigLIP"
WORDS = ["?", "<pad>", "a", "photo", "of", "t", "shirt", "long", "sleeve"]


def test_names_are_embedded_as_open_clip_embeds_their_words(monkeypatch, tmp_path):
    config = open_clip.get_model_config("ViT-B-16-SigLIP")
    config["text_cfg"] |= {"vocab_size": 9, "width": 16, "heads": 2, "layers": 1}
    config["vision_cfg"] = {"layers": 1, "width": 64, "image_size": 16}
    reference = open_clip.CustomTextCLIP(768, config["vision_cfg"], config["text_cfg"]).eval()
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(open_clip, "get_model_config", lambda _: config)

    backbone = ImageTextBackbone(model=NAME, weights="model.safetensors")
    tokens = torch.tensor([[2, 3, 4, 2, *ids, *[1] * 58] for ids in ((5, 6), (7, 8))])
    expected = reference.encode_text(tokens, normalize=True)
    torch.testing.assert_close(backbone.embed_names(["T-shirt", "LongSleeve"]), expected)


@pytest.mark.parametrize("classes", [["0", "1"], ["class_7", "class_8"], ["n0144", "n0162"]])
def test_names_that_differ_only_in_numbers_are_not_looked_up(classes):
    assert ImageTextBackbone(model=NAME, weights="no such file").embed_names(classes) is None

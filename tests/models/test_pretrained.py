"""Published classifiers read images as timm does."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import convnetlab as cnl


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("size", [(700, 431), (97, 150), (160, 160)])
@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.875, "interpolation": "bicubic"},
        {"crop_pct": 0.9, "interpolation": "bilinear"},
        {"crop_pct": 0.95, "crop_mode": "squash"},
        {"crop_pct": 1.15},
    ],
)
def test_the_net_is_shown_what_timms_transform_gives(monkeypatch, settings, size):
    net, shown = timm.create_model("test_resnet.r160_in1k").eval(), []
    net.pretrained_cfg |= settings
    net.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0][0]))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)
    coarse = np.random.default_rng(0).integers(40, 216, (40, 40, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save("a.jpg")
    with Image.open("a.jpg") as image:
        wanted = timm.data.create_transform(**timm.data.resolve_model_data_config(net))(image)
        array = np.array(image)

    model, level = cnl.load("timm/test_resnet.r160_in1k"), 2 / 255
    cnl.predict(model, "a.jpg")
    torch.testing.assert_close(shown[-1], wanted)
    if size != model.input_size:  # pixels of that size count as read already
        cnl.predict(model, array)
        torch.testing.assert_close(shown[-1], wanted, atol=1.5 * level, rtol=0)

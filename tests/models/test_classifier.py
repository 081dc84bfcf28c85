import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.v2 import functional as tv

import convnetlab as cnl
from convnetlab.data.image_format import ImageFormat
from convnetlab.tasks.single_label import SingleLabel


def test_it_takes_bytes_floats_grey_and_other_sizes(stored_run, data):
    model, images = cnl.load(stored_run), data.test.images
    assert torch.equal(model(images), model(images / 255))
    assert torch.equal(model(images[:, :1]), model(images[:, :1].repeat(1, 3, 1, 1)))
    assert torch.equal(model(tv.resize(images, [48, 64])).argmax(1), data.test.labels)
    with pytest.raises(cnl.InputError, match=r"\(N, C, H, W\)"):
        model(images[0])


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_a_tensor_is_framed_as_its_file_would_be(tmp_path, resize):
    from convnetlab.data.decoding.decode import decode

    Image.radial_gradient("L").resize((96, 48)).save("a.png")
    image_format = ImageFormat(height=24, width=24, resize=resize)
    [view] = cnl.Classifier(nn.Identity(), SingleLabel(("a", "b")), image_format).views(
        cnl.read_image("a.png")[None]
    )
    from_file = torch.tensor(decode(tmp_path / "a.png", image_format).values[..., 0]) / 255
    assert (view[0, 0] - from_file).abs().mean() < 0.01


@pytest.mark.parametrize("flip", [False, True])
def test_tta_averages_five_crops_and_mirrors_only_after_flips(data, tiny, flip):
    model = cnl.fit(data, **tiny, crop=12, flip=flip, tta=True).model
    crops = (tv.ten_crop if flip else tv.five_crop)(data.test.images / 255, [12, 12])
    wanted = torch.stack([model.net(crop).softmax(1) for crop in crops]).mean(0)
    torch.testing.assert_close((model(data.test.images) * model.temperature).softmax(1), wanted)


def test_labels_depend_on_neither_precision_nor_batch(hard_data, tiny):
    model, images = cnl.fit(hard_data, **tiny).model, hard_data.train.images
    together = model.probabilities(images)
    assert torch.equal(together.argmax(1), model(images).argmax(1))
    torch.testing.assert_close(together, model(images).softmax(1), atol=0.02, rtol=0)
    alone = torch.cat([model.probabilities(image[None]) for image in images[:20]])
    torch.testing.assert_close(alone, together[:20], atol=1e-3, rtol=0)


def test_predicting_leaves_each_layers_mode_alone(stored_run, data):
    model = cnl.load(stored_run).train()
    model.net[0].eval()
    model.probabilities(data.test.images)
    assert (model.net[0].training, model.net[1].training) == (False, True)

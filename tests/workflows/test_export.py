import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageCms

import convnetlab as cnl
from convnetlab.data.decoding.decode import decode
from convnetlab.data.image_format import CentreCrop, ImageFormat
from convnetlab.models.exporters import EXPORTERS

PAGE = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
[PROGRAM] = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
KINDS = {
    "every fixed crop": {"model": "fastnet", "widths": [8], "tta": True, "flip": True, "size": 12},
    "every classic layer": {
        "model": "multistage",
        "widths": [2, 4],
        "preprocess": "yuv-lcn",
        "normalisation": "divisive",
        "size": 24,
    },
}


def agrees(model, pixels):
    found = cnl.export(model, "model.onnx")
    session = onnxruntime.InferenceSession(found.path)
    [logits] = session.run(["logits"], {"pixels": pixels.contiguous().numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(pixels), atol=2e-3, rtol=1e-3)
    return session.get_modelmeta().custom_metadata_map


@pytest.mark.parametrize("kind", KINDS)
def test_nets_from_scratch(hard_data, kind):
    model = cnl.fit(hard_data, **KINDS[kind], steps=3, balance=0.5).model
    metadata = agrees(model, hard_data.test.images / 255)
    assert tuple(json.loads(metadata["classes"])) == model.classes


def test_an_ensemble_of_probes_on_smaller_images(stripes, local_backbone, stored_run):
    data = cnl.load_data(stripes(20, side=40, noise=300))
    members = [
        local_backbone("test_vit") | {"head": "rbf"},
        {"model": str(stored_run), "head": "knn"},
    ]
    agrees(cnl.fit(data, {"members": members}).model, data.test.images / 255)


def test_the_manuals_lines_give_the_same_label_without_torch(cli, stored_run, photos):
    assert cli("export", stored_run, "--out", "photos.onnx", "--json").json["shape"] == [3, 16, 16]
    assert str(Path(cnl.__file__).parent).encode() not in Path("photos.onnx").read_bytes()
    assert cli("export", stored_run, "--out", "photos.onnx").status == 2
    Image.open(next((photos / "down").iterdir())).resize((90, 60)).save("a.jpg")
    barred = "import sys; sys.modules.update(torch=None, convnetlab=None)\n"
    output = subprocess.check_output([sys.executable, "-c", barred + PROGRAM], text=True)
    assert output.strip() == cnl.predict(stored_run, "a.jpg")[0]["label"] == "down"


def write_unusual(kind):
    bands = np.random.default_rng(0).integers(0, 256, (5, 5, 4), np.uint8)
    clear = Image.merge("RGBA", [b.resize((150, 90)) for b in Image.fromarray(bands).split()])
    exif = Image.Exif()
    exif[0x0112] = 6
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image, options = {
        "transparent": (clear, {}),
        "grey and transparent": (clear.convert("LA"), {}),
        "palette": (clear.quantize(16), {}),
        "rotated": (clear.convert("RGB"), {"format": "JPEG", "exif": exif}),
        "cmyk": (clear.convert("CMYK"), {"format": "JPEG"}),
        "profile": (clear.convert("RGB"), {"icc_profile": swapped}),
        "deep": (Image.fromarray(np.asarray(clear.convert("L"), np.uint16) * 15), {}),
    }[kind]
    image.save("a.jpg", **{"format": "PNG"} | options)


@pytest.mark.parametrize(
    "kind", ["transparent", "grey and transparent", "palette", "rotated", "cmyk", "profile", "deep"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"resize": "pad", "background": 128, "channels": 1},
        {"resize": "crop", "background": 0, "value_range": (0, 16383)},
        {"resize": "crop", "centre_crop": CentreCrop(fraction=0.875, interpolation="bicubic")},
    ],
)
def test_the_manuals_lines_read_files_as_predict_does(monkeypatch, kind, settings):
    image_format, session = ImageFormat(height=32, width=32, **settings), Mock()
    about = {"classes": ["a"], **image_format.model_dump()}
    session.get_modelmeta().custom_metadata_map = {k: json.dumps(v) for k, v in about.items()}
    session.run.return_value = [np.zeros((1, 1))]
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda _: session)
    write_unusual(kind)
    exec(PROGRAM, {})
    [given] = session.run.call_args.args[1]["pixels"]
    wanted = decode(Path("a.jpg"), image_format).as_bytes(image_format.value_range)
    assert np.abs(255 * given.transpose(1, 2, 0) - wanted).max() < 3.5


def test_a_graph_that_disagrees_is_not_written(stored_run, data, monkeypatch):
    other, graph = cnl.fit(data, model="mlp", steps=1).model, EXPORTERS[".onnx"]
    wrong = graph._replace(convert=lambda _, example: graph.convert(other, example))
    monkeypatch.setitem(EXPORTERS, ".onnx", wrong)
    with pytest.raises(cnl.ConvnetlabError, match="was not written"):
        cnl.export(shutil.copytree(stored_run, "run"), "model.onnx")
    assert not Path("model.onnx").exists()

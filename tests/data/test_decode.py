import numpy as np
import pytest
import torch
from PIL import Image

import convnetlab as cnl
from convnetlab.data import decode
from convnetlab.data.bulk import choose_format, decode_adapting, decode_all
from convnetlab.data.imageset import ImageFormat


def quadrants(height=32, width=48):
    picture = np.zeros((height, width, 3), np.uint8)
    picture[: height // 2, : width // 2] = 255, 0, 0
    picture[height // 2 :, width // 2 :] = 0, 0, 255
    return picture


def read(path):
    return cnl.read_image(path).permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize(("tag", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_an_orientation_tag_is_obeyed(suffix, tag, turns):
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(np.rot90(quadrants(), turns)).save(f"a.{suffix}", exif=exif)
    assert np.abs(read(f"a.{suffix}") - quadrants()).mean() < 10


@pytest.mark.parametrize(("mode", "suffix"), [("P", "gif"), ("CMYK", "tif"), ("RGBA", "png")])
def test_other_colour_modes_show_the_same_picture(mode, suffix):
    Image.fromarray(quadrants()).convert(mode).save(f"a.{suffix}")
    assert (read(f"a.{suffix}") == quadrants()).all()


def test_transparency_lies_over_white():
    Image.new("RGBA", (2, 2), (0, 0, 255, 51)).save("a.png")
    assert read("a.png")[0, 0].tolist() == [204, 204, 255]


def test_the_content_decides_the_format_not_the_name():
    Image.fromarray(quadrants()).save("a.jpg", "PNG")
    assert (read("a.jpg") == quadrants()).all()


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_images_share_one_scale(tmp_path, white):
    paths = [tmp_path / "dim.png", tmp_path / "bright.png"]
    for path, values in zip(paths, ([0, white // 5], [0, white]), strict=True):
        Image.fromarray(np.array([values], np.uint16)).save(path)
    decoded = decode_adapting(paths, choose_format(paths, None, "stretch"))
    assert decoded.images.flatten().tolist() == [0, 51, 0, 255]
    assert decoded.format.value_range == (0, white)
    alone = decode_all(paths[:1], decoded.format)
    assert torch.equal(alone.images, decoded.images[:1])


@pytest.mark.parametrize(
    ("resize", "top_left", "middle_left"),
    [("stretch", 0, 0), ("crop", 100, 100), ("pad", 255, 0)],
)
def test_ways_to_resize(tmp_path, resize, top_left, middle_left):
    long = np.full((20, 80), 100, np.uint8)
    long[:, :20] = 0
    Image.fromarray(long).save("a.png")
    values = decode.decode(
        tmp_path / "a.png", ImageFormat(height=20, width=20, resize=resize)
    ).values
    assert (values[0, 0, 0], values[10, 0, 0]) == (top_left, middle_left)


def test_broken_files_are_named_with_the_cause(tmp_path):
    Image.effect_noise((200, 200), 50).save("whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:3000])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("hello")
    causes = {"cut": "truncated", "empty": "empty", "text": "not an image", "gone": "no such file"}
    for name, cause in causes.items():
        with pytest.raises(cnl.InputError, match=f"{name}.jpg: .*{cause}"):
            cnl.read_image(f"{name}.jpg")


def test_an_image_past_the_pixel_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decode, "MAX_PIXELS", 99)
    Image.new("L", (10, 10)).save("a.png")
    with pytest.raises(cnl.InputError, match="more than 99 pixels"):
        cnl.read_image("a.png")

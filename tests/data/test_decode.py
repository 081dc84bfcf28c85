import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

import convnetlab as cnl
from convnetlab.data.decoding import decode
from convnetlab.data.decoding.bulk import choose_format, decode_all, needed_format
from convnetlab.data.image_format import ImageFormat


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
    guess = choose_format(paths, None, "stretch")
    decoded = decode_all(paths, needed_format(guess, decode_all(paths, guess).metadata))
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


@pytest.mark.parametrize("tag", range(1, 9))
def test_every_orientation_is_pillows(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(quadrants()[:20, :30]).save("a.png", exif=exif)
    assert (read("a.png") == np.asarray(ImageOps.exif_transpose(Image.open("a.png")))).all()


def test_a_mistyped_tag_beside_the_orientation_does_no_harm():
    tags = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6") + struct.pack("<HHI4s", 0x0128, 2, 2, b"2")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(quadrants())).save("a.jpg", exif=exif)
    assert np.abs(read("a.jpg") - quadrants()).mean() < 10


def test_a_phones_heic_is_upright():
    found = read(Path(__file__).with_name("turned.heic"))  # `quadrants`, stored on its side
    assert np.abs(found - quadrants(64, 96)).mean() < 10


def test_one_bit_images_and_cmyk_jpegs():
    Image.fromarray(quadrants()[..., 0] > 0).save("a.tif")
    assert (read("a.tif") == quadrants()[..., :1]).all()
    Image.fromarray(quadrants()).convert("CMYK").save("a.jfif", "JPEG", quality=95)
    assert np.abs(read("a.jfif") - quadrants()).mean() < 3


@pytest.mark.parametrize("name", ["sBGR", "sRGB"])
def test_a_colour_profile_is_obeyed_whatever_its_name(name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), name.encode("utf-16-be"))
    Image.fromarray(quadrants()[..., ::-1]).save("a.png", icc_profile=renamed)
    assert np.abs(read("a.png") - quadrants()).max() <= 1
    Image.fromarray(quadrants()).save("a.png", icc_profile=b"damaged")
    assert (read("a.png") == quadrants()).all()


def test_twelve_bit_colour_in_a_sixteen_bit_file_keeps_its_low_bits():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0)
    row = b"\0" + struct.pack(">6H", 4095, 819, 0, 161, 2457, 4095)
    chunks = header, b"IDAT" + zlib.compress(row), b"IEND"
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    assert read("a.png").tolist() == [[[255, 51, 0], [10, 153, 255]]]


@pytest.mark.parametrize(
    ("kind", "white", "stray"),
    [
        (np.uint16, 1023, 65535),
        (np.float32, 1, -9999),
        (np.float32, 1, np.nan),
        (np.float32, 1, 1e9),
    ],
)
def test_a_stray_value_does_not_flatten_the_rest(kind, white, stray):
    ramp = np.tile(np.linspace(0, 1, 52), (40, 1))
    values = (white * ramp).astype(kind)
    values[9, 9] = stray
    Image.fromarray(values).save("a.tif")
    assert np.abs(read("a.tif")[10:, :, 0] - 255 * ramp[10:]).max() <= 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from(["jpg", "png", "webp", "tif", "gif", "bmp"]),
    st.integers(0),
    st.binary(max_size=4),
)
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_any_damage_is_read_or_named(suffix, place, noise):
    path = Path(f"a.{suffix}")
    Image.fromarray(quadrants(8, 8)).save(path)
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + noise + content[place + 2 :])
    try:
        outcome = decode.decode(path, ImageFormat(height=4, width=4)).values.shape[:2]
    except cnl.InputError as error:
        outcome = str(error)
    assert outcome == (4, 4) or path.name in outcome


@pytest.mark.parametrize("text", ["2024:02:29 00:01:40", "    :  :     :  :  ", b"\xff", 7])
def test_the_time_taken_is_read_if_it_can_be(text):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = text
    Image.fromarray(quadrants()).save("a.jpg", exif=exif)
    wanted = 1709164900 if str(text).startswith("2024") else np.nan
    np.testing.assert_equal(decode.decode(Path("a.jpg")).taken, wanted)


@pytest.mark.parametrize("kind", [2, 4, 9])
def test_a_damaged_pointer_to_the_cameras_tags_does_no_harm(kind):
    tag = struct.pack("<HHI4s", 0x8769, kind, 1, b"\xff" * 4)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 1) + tag + bytes(4)
    Image.fromarray(quadrants()).save("a.png", exif=exif)
    assert (read("a.png") == quadrants()).all()

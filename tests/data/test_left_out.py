"""Files in a data folder that are no examples: masks, other formats and paperwork."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import convnetlab as cnl


def at(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((48, 48))


def mask(seed, level=255):
    image = Image.new("L", (48, 48))
    if seed % 4:  # the others show no defect
        ImageDraw.Draw(image).ellipse((seed, 5, seed + 20, 30), level)
    return image


def count(data):
    return sum(len(images) for _, images in data.items())


@pytest.mark.parametrize(
    ("photo_name", "mask_name", "level"),
    [
        ("{c}/{n}.jpg", "{c}/{n}.png", 255),
        ("{c}/{n}.jpg", "{c}/{n}.png", 1),
        ("{c}/x{n}.png", "{c}/x{n}_mask.png", 255),
        ("{c}/image_{n}.png", "{c}/mask_{n}.jpg", 255),
        ("{c}/images/{n}.jpg", "{c}/masks/{n}.png", 2),
        ("images/{c}/{n}.png", "masks/{c}/{n}.png", 255),
        ("segmentation data/{c}/{n}.png", "segmentation data/ground_truth/{c}/{n}_gt.bmp", 255),
    ],
)
def test_masks_are_left_out_and_named(photo_name, mask_name, level):
    names = [{"c": "ab"[n % 2], "n": n} for n in range(20)]
    for n, name in enumerate(names):
        photo(n).save(at("set/" + photo_name.format(**name)))
        mask(n, level).save(at("set/" + mask_name.format(**name)))
    data = cnl.load_data("set")
    assert (data.classes, count(data)) == (("a", "b"), 20)
    assert data.skipped.keys() == {mask_name.format(**name) for name in names}
    assert all("mask of" in reason for reason in data.skipped.values())


def test_pictures_that_only_share_a_name_stay():
    for n in range(20):
        folder = ("mask", "bare")[n % 2]
        photo(n).save(at(f"set/{folder}/{n // 2}.jpg"))
    photo(30).save("set/bare/0.png")
    photo(31).save("set/bare/1_mask.png")
    cut_out = Image.new("RGB", (48, 48), "white")
    cut_out.paste(photo(32).resize((14, 14)))
    cut_out.save("set/bare/2.png")
    for suffix in ("png", "jpg"):
        mask(3).save(f"set/bare/drawing.{suffix}")
    mask(5).save("set/bare/3.png")
    data = cnl.load_data("set")
    assert (list(data.skipped), count(data)) == (["bare/3.png"], 25)


def test_a_name_without_its_suffix_means_the_photo_not_its_mask():
    for n in range(20):
        photo(n).save(at(f"set/{n}.jpg"))
        mask(n).save(f"set/{n}.png")
    at("set/labels.csv").write_text("id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    data = cnl.load_data("set")
    assert data.skipped.keys() == {f"{n}.png" for n in range(20)}


def test_other_files_are_counted_but_paperwork_is_not(tmp_path, write_folders):
    root = write_folders(tmp_path / "set")
    others = {"down/a.dcm", "down/clip.MP4", "down/IM0001", "plain/notes.txt", "scans/b.dcm"}
    paperwork = {
        "README",
        "LICENSE.txt",
        "down/readme.txt",
        "classes.txt",
        "down/Thumbs.db",
        "a.py",
    }
    for name in others | paperwork:
        at(root / name).write_text("x")
    skipped = cnl.load_data(root).skipped
    assert skipped.keys() == others
    assert "DICOM" in skipped["down/a.dcm"]


def test_a_folder_of_nothing_but_dicom_files_says_so():
    at("set/a/1.dcm").touch()
    with pytest.raises(cnl.InputError, match="DICOM"):
        cnl.load_data("set")


def test_files_that_the_folders_table_does_not_list_are_counted():
    for n in range(21):
        photo(n).save(at(f"set/img/{n}.png"))
    at("set/img/21.dcm").touch()
    at("set/labels.csv").write_text("id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(20)))
    assert cnl.load_data("set").skipped.keys() == {"img/20.png", "img/21.dcm"}


def test_unmarked_pictures_in_the_default_folders_are_no_class(tmp_path, write_folders):
    root = write_folders(tmp_path / "set")
    (root / "plain").rename(root / "attacks")
    photo(0).save(at(root / "explanations-2/000-gradcam.png"))
    shutil.copy(root / "down/001.png", root / "down/a-figure.png")
    data = cnl.load_data(root)
    assert (data.classes, data.skipped, count(data)) == (("across", "attacks", "down"), {}, 31)

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

import convnetlab as cnl


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def label_names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: x.astype(np.float32),
        lambda x: torch.tensor(x).permute(0, 3, 1, 2) / 255,
        list,
    ],
)
def test_arrays_in_any_usual_form(stripes, data, form):
    images, labels = stripes(40)
    assert torch.equal(cnl.load_data((form(images), labels)).test.images, data.test.images)


def test_npz_with_splits_and_class_names():
    test = noise(2, 5, 5, seed=1)
    arrays = {"x_train": noise(8, 5, 5), "y_train": [0, 1] * 4, "x_test": test, "y_test": [1, 0]}
    np.savez("a.npz", classes=["z", "a"], **arrays)
    data = cnl.load_data("a.npz")
    assert (data.classes, label_names(data.test)) == (("z", "a"), ["a", "z"])
    assert (data.test.images[:, 0].numpy() == test).all()


def test_npz_is_never_unpickled():
    np.savez("a.npz", images=noise(2, 4, 4), labels=np.array([{}, {}]))
    with pytest.raises(cnl.InputError, match="never unpickled"):
        cnl.load_data("a.npz")


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (noise(4, 5, 5), [0, 1, 0], "4 images but 3 labels"),
        (noise(4, 25), [0, 1, 0, 1], "shape"),
        (np.full((4, 5, 5), np.nan), [0, 1, 0, 1], "NaN"),
        (noise(4, 5, 5), [0.5, 1, 0, 1], "whole numbers"),
        (noise(4, 5, 5), [1, 1, 1, 1], "only one class"),
    ],
)
def test_bad_arrays(images, labels, cause):
    with pytest.raises(cnl.InputError, match=cause):
        cnl.load_data((images, labels))


def test_svhn(tmp_path):
    test = noise(32, 32, 3, 2, seed=1)
    savemat("train_32x32.mat", {"X": noise(32, 32, 3, 8), "y": np.array([[10], [1]] * 4)})
    savemat("test_32x32.mat", {"X": test, "y": np.array([[1], [10]])})
    data = cnl.load_data(tmp_path)
    assert label_names(data.test) == ["1", "0"]
    assert (data.test.images[1].permute(1, 2, 0).numpy() == test[..., 1]).all()


def test_svhn_with_extra_takes_validation_from_both(tmp_path):
    for seed, (part, count) in enumerate({"train": 1800, "extra": 1000, "test": 4}.items()):
        labels = np.array([[1], [2]] * (count // 2))
        savemat(f"{part}_32x32.mat", {"X": noise(4, 4, 3, count, seed=seed), "y": labels})
    sources = [name.split("/")[0] for name in cnl.load_data(tmp_path).val.names]
    assert (sources.count("train"), sources.count("extra")) == (2 * 400, 2 * 200)


@pytest.mark.parametrize(
    ("files", "names", "prefix"),
    [
        ([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], "batches.meta", b""),
        (["train", "test"], "fine_label_names", b"\x07"),
    ],
)
def test_cifar(tmp_path, files, names, prefix):
    for seed, file in enumerate(files):
        images = noise(4, 3, 32, 32, seed=seed)
        records = (prefix + bytes([row % 2]) + image.tobytes() for row, image in enumerate(images))
        (tmp_path / f"{file}.bin").write_bytes(b"".join(records))
    (tmp_path / f"{names}.txt").write_text("ship\ncat\n\n")
    data = cnl.load_data(tmp_path)
    assert label_names(data.test) == ["ship", "cat", "ship", "cat"]
    assert (data.test.images.numpy() == images).all()

    (tmp_path / f"{files[0]}.bin").write_bytes(b"cut")
    with pytest.raises(cnl.InputError, match="cut off"):
        cnl.load_data(tmp_path)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx(tmp_path, suffix, pack):
    for seed, split in enumerate(["train", "t10k"]):
        images = noise(4, 5, 6, seed=seed)
        files = {
            "images-idx3": struct.pack(">4i", 2051, 4, 5, 6) + images.tobytes(),
            "labels-idx1": struct.pack(">2i4B", 2049, 4, 3, 7, 7, 3),
        }
        for kind, content in files.items():
            (tmp_path / f"{split}-{kind}-ubyte{suffix}").write_bytes(pack(content))
    data = cnl.load_data(tmp_path)
    assert label_names(data.test) == ["3", "7", "7", "3"]
    assert (data.test.images[:, 0].numpy() == images).all()


def test_tiny_imagenet(tmp_path):
    files = [f"train/{wnid}/images/{n}.JPEG" for wnid in ("n1", "n2") for n in range(3)]
    files += ["val/images/a.JPEG", "val/images/b.JPEG", "test/images/c.JPEG"]
    for seed, file in enumerate(files):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(8, 8, 3, seed=seed)).save(file)
    (tmp_path / "wnids.txt").write_text("n2\nn1\n")
    (tmp_path / "words.txt").write_text("n0\tentity\nn1\tgoldfish, Carassius\nn2\tbee\n")
    (tmp_path / "val/val_annotations.txt").write_text("a.JPEG\tn1\t0\t0\nb.JPEG\tn2\t0\t0\n")
    data = cnl.load_data(tmp_path)
    assert label_names(data.test) == ["goldfish", "bee"]
    assert len(data.train) + len(data.val) == 6


@pytest.mark.parametrize("white", [1.02, 5, 16, 4000])
def test_no_range_of_values_is_crushed(stripes, white):
    images, labels = stripes(5)
    assert len(cnl.load_data((images / 255 * white, labels)).train.images.unique()) > 150

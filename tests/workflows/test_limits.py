import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import convnetlab as cnl
from convnetlab.data.readers import arrays, tables
from convnetlab.utils.device import Hardware


@pytest.mark.parametrize("width", [10**7, 10**13, 10**18])
def test_a_net_that_cannot_fit_is_refused(data, width, monkeypatch):
    monkeypatch.setattr("convnetlab.models.nets.cost.free_host_bytes", lambda: 10**9)
    with pytest.raises(cnl.InputError, match="too many weights"):
        cnl.fit(data, model="mlp", hidden=[width])


def test_a_batch_that_cannot_fit_is_refused_with_one_that_can(data, monkeypatch):
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 3_000_000)
    with pytest.raises(cnl.InputError, match=r"Set batch_size=\d+") as refusal:
        cnl.fit(data, model="fastnet", batch_size=80, steps=1)
    smaller = int(str(refusal.value).rstrip(".").rpartition("=")[2])
    assert cnl.fit(data, model="fastnet", batch_size=smaller, steps=1).history


def test_too_many_classes_are_refused():
    with pytest.raises(cnl.InputError, match="10,001 classes"):
        cnl.load_data((np.zeros((10_001, 2, 2)), np.arange(10_001)))


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 5)
    (tmp_path / "labels.csv").write_text("path,label\n" + "a.png,x\n" * 6)
    with pytest.raises(cnl.InputError, match="limit of 5 rows"):
        cnl.load_data("labels.csv")


def test_an_archive_that_would_fill_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(arrays, "free_host_bytes", lambda: 10**6)
    np.savez_compressed("zeros.npz", images=np.zeros((20, 99, 99)), labels=np.arange(20) % 2)
    with pytest.raises(cnl.InputError, match="more than the free memory"):
        cnl.load_data("zeros.npz")


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        ("lenet", {"kernels": [3, 99]}),
        ("fastnet", {"kernels": [2, 33], "widths": [2]}),
        ("multistage", {"norm_windows": [99], "widths": [2, 2]}),
        ("multistage", {"padding": 99, "widths": [2, 2]}),
        ("mlp", {"crop_padding": 99, "crop": 8}),
    ],
)
def test_a_kernel_or_margin_beyond_the_images_is_refused(data, model, setting):
    with pytest.raises(cnl.InputError, match=f"{next(iter(setting))}=.* too large for images of"):
        cnl.fit(data, model=model, steps=1, **setting)


def test_a_kernel_may_be_as_large_as_the_images(data):
    assert cnl.fit(data, model="lenet", widths=[2], kernels=[16], steps=1).history


def test_patches_that_are_too_large_to_whiten_are_refused(data):
    with pytest.raises(cnl.InputError, match="too many to whiten"):
        cnl.fit(data, model="fastnet", size=20, kernels=[19, 3], widths=[2], steps=1)


def test_a_model_too_large_for_onnx_is_refused(stored_run):
    model = cnl.load(stored_run)
    model.net.register_buffer("ballast", torch.zeros(1).expand(600_000_000))
    with pytest.raises(cnl.InputError, match=r"2\.4 GB of weights"):
        cnl.export(model, "model.onnx")


@pytest.mark.parametrize("stem", ["x" * 244, "花" * 81], ids=["ascii", "three-byte"])
def test_the_longest_file_names_are_explained(cli, stored_run, photos, stem):
    names = [f"{stem}{number}.png" for number in (1, 2)]
    for name, source in zip(names, sorted(photos.glob("down/*")), strict=False):
        shutil.copy(source, name)
    pictures = {row["picture"] for row in cli("explain", stored_run, *names, "--json").json}
    assert [Path(picture).is_file() for picture in pictures] == [True, True]


def test_out_may_have_the_longest_name(cli, stored_run, photos):
    out = Path("x" * 251 + ".csv")
    assert cli("predict", stored_run, photos / "down", "--out", out).status == 0
    assert out.read_text("utf-8").startswith("path,label")

import numpy as np
import pytest

import convnetlab as cnl
from convnetlab.data import arrays, tables
from convnetlab.device import Hardware


@pytest.mark.parametrize("width", [10**7, 10**13, 10**18])
def test_a_net_that_cannot_fit_is_refused(data, width, monkeypatch):
    monkeypatch.setattr("convnetlab.nets.cost.free_host_bytes", lambda: 10**9)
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

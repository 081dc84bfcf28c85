"""Small data that every test can make for itself. No test needs the network."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import convnetlab as cnl
from convnetlab.cli import main
from convnetlab.models.backbones import hub
from convnetlab.models.backbones.image_text import ImageTextBackbone

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

CLASSES = ("across", "down", "plain")
LOOPBACK = "127.0.0.1"


def _stripes(per_class, side=16, seed=0, noise=40):
    """Noisy images (N, H, W, 3) of stripes across, stripes down or none, and their labels."""
    rng = np.random.default_rng(seed)
    wave = 60 * np.sin(np.arange(side) * 16 / side)
    patterns = np.stack(np.broadcast_arrays(wave[:, None], wave[None, :], 0))
    labels = np.tile(np.arange(3), per_class)
    images = 128 + patterns[labels][..., None] + rng.normal(0, noise, (len(labels), side, side, 3))
    return images.clip(0, 255).astype(np.uint8), np.array(CLASSES)[labels]


def _write_folders(root, per_class=10, **options):
    for number, (image, label) in enumerate(zip(*_stripes(per_class, **options), strict=True)):
        (root / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / label / f"{number:03}.png")
    return root


def _blobs(count, side=24, seed=0):
    """Smooth pictures (N, H, W, 3), each unlike any other."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(one).resize((side, side)) for one in coarse])


def _write_images(root, images):
    """Save each array or Pillow image under its path."""
    for name, image in images.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)
    return Path(root)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVNETLAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVNETLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.file_exists", lambda *_: True)  # spares the network
    torch.manual_seed(0)


@pytest.fixture
def small_backbones(monkeypatch):
    """Each pretrained net is one of timm's tiny test models, with fixed random weights."""
    import timm

    create = timm.create_model

    def stand_in(name, pretrained=False, **options):
        options.pop("pretrained_cfg_overlay", None)
        with torch.random.fork_rng([]):
            torch.manual_seed(len(name))
            if "vit" in name:
                pooling = {"class_token": False, "global_pool": "map"} if "siglip" in name else {}
                return create(
                    "test_vit", **pooling, patch_size=16 if pooling else 14, depth=2, **options
                )
            return create("test_resnet", **options)

    monkeypatch.setattr(timm, "create_model", stand_in)
    monkeypatch.setattr(hub, "cached_weights", lambda *_: "at hand")
    monkeypatch.setattr(ImageTextBackbone, "embed_names", lambda *_: None)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.create_model", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr(hub, "cached_weights", lambda *_: None)


@pytest.fixture
def fp32(monkeypatch):
    monkeypatch.setenv("CONVNETLAB_PRECISION", "fp32")


@pytest.fixture(scope="session")
def stripes():
    return _stripes


@pytest.fixture(scope="session")
def blobs():
    return _blobs


@pytest.fixture(scope="session")
def write_images():
    return _write_images


@pytest.fixture(scope="session")
def write_folders():
    return _write_folders


@pytest.fixture(scope="session")
def data():
    return cnl.load_data(_stripes(40))


@pytest.fixture(scope="session")
def hard_data():
    """So noisy that models make mistakes."""
    return cnl.load_data(_stripes(100, side=8, noise=400))


@pytest.fixture(scope="session")
def tiny():
    """Settings for a net that trains in a blink."""
    return {"model": "lenet", "widths": [4], "kernels": [3], "hidden": [8], "steps": 12}


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return _write_folders(tmp_path_factory.mktemp("data") / "photos", per_class=30)


@pytest.fixture(scope="session")
def stored_run(tmp_path_factory, photos):
    """Copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "photos"
    cnl.fit(photos, model="lenet", epochs=15, batch_size=16, out=folder)
    return folder


@pytest.fixture(scope="session")
def local_backbone(tmp_path_factory):
    """Settings for one of timm's tiny test models, with weights in a file."""
    import timm
    from safetensors.torch import save_file

    def settings_for(name):
        path = tmp_path_factory.mktemp("weights") / "model.safetensors"
        save_file(timm.create_model(name).state_dict(), path)
        return {"model": f"timm/{name}", "weights": str(path), "size": 32}

    return settings_for


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["convnetlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def start():
    with ExitStack() as running:

        def start(*arguments):
            process = running.enter_context(subprocess.Popen([sys.executable, "-m", *arguments]))
            running.callback(process.kill)
            return process

        yield start


@pytest.fixture
def cluster(start):
    """A scheduler's address, and a function that starts a worker for it."""
    port, private = _free_port(), ("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0")
    address = f"tcp://{LOOPBACK}:{port}"
    start("dask", "scheduler", "--host", LOOPBACK, "--port", port, *private)
    options = "--host", LOOPBACK, "--nthreads", "1", "--no-nanny", *private
    return address, partial(start, "dask", "worker", address, *options)


def _free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return str(server.getsockname()[1])

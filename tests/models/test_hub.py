"""Pretrained weights, with a server on loopback in the place of the hub."""

import os
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

import convnetlab as cnl


@pytest.fixture
def broken_hub():
    """Hangs up on each request, or if `is_silent` holds it open without an answer.

    It counts the requests that are for a model.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while received := self.request.recv(4096):
                server.requests += b"/timm/" in received
                if not server.is_silent:
                    break

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_silent", [False, True], ids=["hangs up", "is silent"])
def test_a_hub_that_does_not_answer_is_asked_only_once(broken_hub, photos, is_silent):
    broken_hub.is_silent = is_silent
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{broken_hub.server_address[1]}",
        "HF_HUB_CACHE": "empty",
        "HF_HUB_ETAG_TIMEOUT": "3",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "no_proxy": "127.0.0.1",
    }
    command = sys.executable, "-m", "convnetlab", "fit", photos, "--model=timm/test_resnet"
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "Cannot load the weights of timm/test_resnet" in ended.stderr
    assert "did not answer within 3 s" in ended.stderr or not is_silent
    assert broken_hub.requests <= 1


@pytest.mark.parametrize(
    ("name", "file", "save"),
    [
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "model.safetensors", save_file),  # once .npz
        ("test_resnet.r160_in1k", "pytorch_model.bin", torch.save),
    ],
)
def test_cached_weights_are_used_without_the_hub(monkeypatch, name, file, save):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda *_: pytest.fail("asked the hub"))
    cached, revision = Path("hub", f"models--timm--{name}"), "0" * 40
    for folder in ("refs", f"snapshots/{revision}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(revision)
    published = timm.create_model(name)
    save(published.state_dict(), cached / "snapshots" / revision / file)
    loaded = cnl.load(f"timm/{name}", device="cpu")
    torch.testing.assert_close(list(loaded.parameters()), list(published.parameters()))

import pytest
import torch
from torch import nn

import convnetlab as cnl
from convnetlab.training import loop
from convnetlab.utils.pixels import resize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

EVERY_REGULARISER = {
    "l1": 1e-5, "l2": 1e-4, "dropout": 0.2, "conv_dropout": 0.1, "input_noise": 0.02,
    "weight_noise": 1e-4, "flip": True, "flip_vertical": True, "translate": 2, "crop": 12,
    "resized_crop": 0.2, "rotate": 5, "contrast": 0.2, "tint": 0.1, "cutout": 0.2,
    "adversarial": 0.01, "mixup": 0.2, "cutmix": 0.2, "label_smoothing": 0.1,
    "weight_averaging": 0.1,
}  # fmt: skip

RECIPES = [
    {"model": "fastnet", "scales": [0.8, 1], "flip": True, "hard_examples": 2, "round_up": True},
    {"model": "multistage"},
    {"model": "fivelayer"},
    {"model": "mlp"},
    {"model": "lenet", **EVERY_REGULARISER},
    *({"model": "lenet", "optimiser": name} for name in ("sgd", "adamw", "muon", "lm")),
]


def weights(data, settings):
    run = cnl.fit(data, device="cuda", epochs=4, batch_size=17, **settings)
    return run.model.state_dict()


@pytest.mark.parametrize("model", ["fastnet", "multistage"])
def test_nets_learn(data, model):
    run = cnl.fit(data, model=model, device="cuda", epochs=30, contrast=0.2, dropout=0.1)
    assert run.metrics["accuracy"] >= 0.9


@pytest.mark.parametrize("settings", RECIPES, ids=lambda settings: str(settings)[:50])
def test_replaying_gives_the_weights_of_running_each_step(data, settings, monkeypatch):
    def each_step(update, *_):
        return lambda size, rows, *numbers: update(
            size, rows, *(torch.full((), number, device="cuda") for number in numbers)
        )

    replayed = weights(data, settings)
    monkeypatch.setattr(loop, "CudaGraphStep", each_step)
    torch.testing.assert_close(replayed, weights(data, settings), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["gradient", "integrated", "gradcam", "occlusion"])
def test_maps_are_those_of_the_cpu(data, method):
    model = cnl.fit(data, model="fivelayer", device="cpu", steps=5).model
    here, there = (
        cnl.explain(model.to(device), data.test.images, target=0, method=method)
        for device in ("cpu", "cuda")
    )
    assert (here - there).norm() < 2e-4 * here.norm()


@pytest.mark.parametrize("size", [(18, 25), (9, 9), (40, 32)])
def test_resizing_for_training_is_that_of_the_cpu(size):
    pixels = torch.rand(2, 3, 32, 32)
    here, there = (resize(pixels.to(device), size, sharp=True).cpu() for device in ("cpu", "cuda"))
    torch.testing.assert_close(here, there, atol=1e-5, rtol=0)


def test_a_users_module_runs_at_every_step(data):
    calls = []
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    module.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    cnl.fit(data, model=module, device="cuda", steps=20)
    assert sum(calls) == 20


def test_a_built_in_net_is_replayed(data, monkeypatch):
    replays, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(original(self)))
    cnl.fit(data, model="lenet", device="cuda", steps=20, batch_size=999)
    assert len(replays) == 19

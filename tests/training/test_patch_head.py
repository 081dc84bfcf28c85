"""The `patches` head, its experts and stacking, against references and planted patterns."""

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

import convnetlab as cnl
from convnetlab.models.backbones.image_text import ImageTextBackbone
from convnetlab.models.backbones.patches import covariance
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.context import RunContext
from convnetlab.training.probes import patch_head
from convnetlab.training.probes.experts import AttentionExpert, RidgeExpert
from convnetlab.training.stacking import fit_stack
from convnetlab.utils.device import Hardware

TASK = SingleLabel(("a", "b", "c"))
VIT, CONVNET, SIGLIP = (
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/resnet18.a1_in1k",
    "open_clip/ViT-B-16-SigLIP",
)
pytestmark = pytest.mark.usefixtures("small_backbones")


def spots(count, height=56, width=56):
    """Noise with a small red or blue square, anywhere. Also return where it is."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    images = rng.normal(0.5, 0.1, (count, height, width, 3))
    corners = 14 * rng.integers(0, (height // 14, width // 14), (count, 2))
    for image, (top, left), label in zip(images, corners, labels, strict=True):
        image[top : top + 14, left : left + 14] = [1 - label, 0, label]
    return images.clip(0, 1), labels, corners


def test_the_covariance_is_the_matrix_square_root():
    maps = torch.randn(1, 6, 9, 9, dtype=torch.float64)
    root = scipy.linalg.sqrtm((maps[0].flatten(1) @ maps[0].flatten(1).T).numpy()).ravel()
    np.testing.assert_allclose(covariance(maps)[0], root / np.linalg.norm(root), atol=1e-3)


def test_ridge_agrees_with_scikit_learn_and_its_weights_give_its_scores():
    features, subset = torch.randn(40, 70) + 3, torch.arange(40) % 4 > 0
    expert = RidgeExpert(features, TASK.targets(torch.arange(40) % 3))
    [scores] = expert.fit(subset[None], 0.2)
    inputs = F.pad(expert.features, (0, 1), value=1)
    reference = Ridge(0.2, fit_intercept=False).fit(inputs[subset], expert.targets[subset])
    np.testing.assert_allclose(scores, reference.predict(inputs), atol=1e-3)
    torch.testing.assert_close(F.linear(features, **expert.state(0.2)), scores, atol=1e-3, rtol=0)


def test_attention_finds_one_patch_among_many_and_never_learns_from_held_out_labels():
    labels, maps = torch.arange(240) % 3, torch.randn(240, 8, 100)
    places = torch.randint(100, (240,))
    maps[torch.arange(240), labels, places] += 7
    maps[torch.arange(240), 7, places] += 7
    context, learned = RunContext(0, Hardware.choose("cpu")), torch.arange(240) < 180

    def scores(labels):
        expert = AttentionExpert([maps.view(240, 8, 10, 10)], TASK.targets(labels), TASK, context)
        return expert.fit(torch.stack([learned, ~learned]), 0)[0]

    assert (scores(labels).argmax(1) == labels)[~learned].float().mean() > 0.9
    assert (maps.mean(2)[:, :3].argmax(1) == labels).float().mean() < 0.7
    assert torch.equal(scores(labels), scores(labels.where(learned, 0)))


def test_stacking_finds_the_weights_of_independent_evidence():
    """Each model's logits are exact log-likelihoods, so Bayes adds them up with weight 1."""
    labels = torch.arange(6000) % 3
    logits = [gap * (gap * TASK.targets(labels) + torch.randn(6000, 3)) for gap in (1, 0.7)]
    stack = fit_stack(
        TASK, torch.stack([*logits, torch.randn(6000, 3)]), labels, torch.arange(6000)
    )
    np.testing.assert_allclose(stack.weights, [1, 1, 0], atol=0.1)


def test_stacking_many_useless_models_claims_no_skill():
    labels, logits = torch.arange(300) % 3, torch.randn(100, 300, 3)
    stack = fit_stack(TASK, logits, labels, torch.arange(300))
    flattered = torch.tensordot(stack.weights, logits, 1).argmax(1) == labels
    assert (stack.held_out.argmax(1) == labels).float().mean() < 0.41 < flattered.float().mean()


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("model", [VIT, CONVNET, SIGLIP])
def test_the_one_layer_gives_the_sum_of_its_experts(model, monkeypatch):
    write, expected = patch_head._write_weights, []

    def record(net, used):
        for fitted, weight in used:
            everything = torch.ones(1, len(data.pool), dtype=torch.bool)
            scores = fitted.expert.fitter.fit(everything, fitted.best.option)[0]
            expected.append(weight / fitted.temperature * scores)
        write(net, used)

    monkeypatch.setattr(patch_head, "_write_weights", record)
    data = cnl.load_data(spots(40)[:2])
    run = cnl.fit(data, model=model, head="patches", size=64, keep_proportions=True)
    logits = run.model(data.pool.images) * run.model.temperature
    assert len(expected) > 3
    torch.testing.assert_close(logits, sum(expected), atol=0.05, rtol=0.02)


def test_an_ensemble_of_patch_heads_opens_exports_and_is_explained_and_attacked():
    images, labels, corners = spots(120, height=112, width=42)
    shared = {"head": "patches", "size": 70, "keep_proportions": True, "use_val": True}
    recipe = {"weighted": True, "members": [{"model": m, **shared} for m in (VIT, CONVNET)]}
    run = cnl.fit((images, labels), recipe, out="run", report=False)
    assert [member.size for member in run.record.members] == [(112, 42), (112, 48)]
    assert run.metrics["accuracy"] == 1

    model, pixels = cnl.load("run"), torch.tensor(images[:16]).float().permute(0, 3, 1, 2)
    weighted = sum(w * m(pixels) for w, m in zip(run.record.member_weights, model.net, strict=True))
    torch.testing.assert_close(run.model(pixels) * run.model.temperature, weighted)
    assert torch.equal(cnl.fit((images, labels), "run/recipe.toml").model(pixels), model(pixels))
    assert cnl.export("run", "model.onnx")  # which compares the file's answers with the model's

    peaks = cnl.explain(model, pixels, method="gradcam").flatten(1).argmax(1)
    offsets = torch.stack([peaks // 42, peaks % 42], 1) - torch.tensor(corners[:16]) - 7
    assert (offsets.abs().amax(1) <= 10).float().mean() > 0.8
    attacked = cnl.attack(model, pixels, torch.tensor(labels[:16]), eps=0.3, method="pgd")
    assert attacked.summary()["robust_accuracy"] < 0.3


def test_fine_tuning_can_start_from_it_and_a_later_run_from_that():
    data = cnl.load_data(spots(40)[:2])
    run = cnl.fit(data, model=CONVNET, head="patches", size=64, finetune=True, steps=4, out="run")
    assert run.metrics["accuracy"] == cnl.fit(data, model="run").metrics["accuracy"] == 1


@pytest.mark.parametrize("means_something", [True, False])
def test_class_names_count_as_far_as_held_out_images_bear_them_out(means_something, monkeypatch):
    images, labels, _ = spots(24, 64, 64)
    settings = {"model": SIGLIP, "head": "patches", "size": 64}
    plain = cnl.fit((images, labels), **settings).model.net[1]
    last = plain.features.groups(torch.tensor(images).float().permute(0, 3, 1, 2))["the last layer"]
    names = torch.stack([last[0][labels == label].mean(0) for label in (0, 1)]).detach()
    names = F.normalize(names - names.mean(0)) * (1 if means_something else -1)
    monkeypatch.setattr(ImageTextBackbone, "embed_names", lambda *_: names)
    run = cnl.fit((images, labels), **settings)
    assert ("the classes' names" in run.record.notes[-1]) == means_something


def test_past_its_limit_the_head_is_refused(monkeypatch):
    monkeypatch.setattr(patch_head, "_MOST_IMAGES", 10)
    with pytest.raises(cnl.InputError, match="head=softmax"):
        cnl.fit(spots(40)[:2], model=CONVNET, head="patches", size=64)


def test_one_image_a_class_still_gives_a_model():
    images, labels, _ = spots(4)
    data = {
        "x_train": images[:2],
        "y_train": labels[:2],
        "x_test": images[2:],
        "y_test": labels[2:],
    }
    run = cnl.fit(data)
    assert run.model.probabilities(cnl.load_data(data).train.images).argmax(1).tolist() == [0, 1]

import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

import convnetlab as cnl
from convnetlab.training.context import RunContext
from convnetlab.training.probes import features
from convnetlab.utils.device import Hardware


def fitted_head(data, settings):
    """The raw scores for the test images, and the features that the head reads of both sets."""
    recipe = cnl.Recipe(**settings)
    model, train = cnl.fit(data, recipe).model, recipe.data.subset(data.train, 0)
    net = model.net[1]
    on_train, on_test = (
        ((net.features(model.views(part.images)[0]) - net.mean) * net.gain).detach().double()
        for part in (train, data.test)
    )
    scores = (model(data.test.images) * model.temperature).detach().double()
    return scores, (on_train.numpy(), train.labels), on_test.numpy()


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("per_class", [5, 70])
@pytest.mark.parametrize("blocks", [1, 4])  # more images than features, and fewer
def test_softmax_is_scikit_learns_logistic_regression(hard_data, local_backbone, per_class, blocks):
    changes = {"head_penalty": 0.1, "per_class": per_class, "feature_blocks": blocks}
    scores, train, test = fitted_head(hard_data, local_backbone("test_resnet") | changes)
    reference = LogisticRegression(C=1 / (0.1 * len(train[1])), tol=1e-8, max_iter=1000)
    assert (
        np.abs(scores.softmax(1).numpy() - reference.fit(*train).predict_proba(test)).max() < 0.01
    )


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize(("head", "penalty"), [("svm", 1), ("rbf", 0.01)])
def test_the_svms_are_scikit_learns(hard_data, local_backbone, head, penalty):
    changes = {"head": head, "head_penalty": penalty}
    scores, (train, labels), test = fitted_head(hard_data, local_backbone("test_resnet") | changes)
    if head == "rbf":
        gamma = 1 / (2 * np.square(train).sum(1).mean())
        lift = Nystroem(gamma=gamma, n_components=len(train)).fit(train).transform
        train, test = lift(train), lift(test)
    reference = LinearSVC(C=1 / (penalty * len(train)), intercept_scaling=100, tol=1e-8, dual=False)
    assert (
        np.abs(scores.numpy() - reference.fit(train, labels).decision_function(test)).max() < 0.03
    )


@pytest.mark.usefixtures("fp32")
def test_knn_is_scikit_learns(hard_data, local_backbone):
    changes = {"head": "knn", "neighbours": 7}
    scores, train, test = fitted_head(hard_data, local_backbone("test_resnet") | changes)
    reference = KNeighborsClassifier(7, metric="cosine", weights=lambda gaps: np.exp(-gaps / 0.07))
    assert (
        np.abs(scores.softmax(1).numpy() - reference.fit(*train).predict_proba(test)).max() < 0.01
    )


@pytest.mark.parametrize("head", ["softmax", "svm", "rbf", "knn"])
def test_each_head_is_stored_whole_and_can_be_attacked(hard_data, local_backbone, head):
    run = cnl.fit(hard_data, **local_backbone("test_vit"), head=head, out="run", report=False)
    model, test = cnl.load("run"), hard_data.test
    assert torch.equal(model(test.images), run.model(test.images))
    assert cnl.evaluate(model, hard_data)["accuracy"] == run.metrics["accuracy"]
    result = cnl.attack(model, test.images, test.labels, eps=32 / 255, steps=5)
    assert result.robust_accuracy < result.clean_accuracy / 2


# On some CPUs, PyTorch 2.11 rounds an image's features by its place in the batch.
ROUNDS_ALIKE = torch.__version__ >= "2.14"


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_features_are_computed_once_for_each_picture(
    stripes, local_backbone, monkeypatch, tmp_path, precision
):
    monkeypatch.setenv("CONVNETLAB_PRECISION", precision)
    computed, store = [], features._store
    monkeypatch.setattr(features, "_store", lambda *a: computed.append(len(a[1])) or store(*a))
    settings, (images, labels) = local_backbone("test_vit"), stripes(21)
    cnl.fit((images[:60], labels[:60]), **settings)
    assert sum(computed) == 60
    warm = cnl.fit((images, labels), **settings)
    assert sum(computed) == 63
    for file in (tmp_path / "cache").rglob("*.cache"):
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    cold = cnl.fit((images, labels), **settings)
    assert sum(computed) == 126
    torch.testing.assert_close(*(run.model.net[1].mean for run in (cold, warm)), rtol=0, atol=1e-5)
    if ROUNDS_ALIKE:
        torch.testing.assert_close(cold.model.state_dict(), warm.model.state_dict(), rtol=0, atol=0)
    cnl.fit((images, labels), **local_backbone("test_vit"))  # other weights under the same name
    assert sum(computed) == 189


@pytest.mark.usefixtures("fp32")
def test_features_do_not_depend_on_an_images_place_in_its_batch(data, local_backbone, monkeypatch):
    model = cnl.fit(data, **local_backbone("test_vit")).model
    found = []
    for skipped in range(4):
        monkeypatch.setenv("CONVNETLAB_CACHE", f"empty-{skipped}")
        images = data.train.take(slice(skipped, 20))
        found.append(
            features.frozen_features(model, images, RunContext(0, Hardware.choose("cpu")))[-16:]
        )
    for other in found:
        torch.testing.assert_close(found[0], other, rtol=0, atol=0 if ROUNDS_ALIKE else 1e-5)


@pytest.mark.parametrize("settings", [{"head": "knn"}, {"finetune": True, "epochs": 1}])
def test_an_earlier_run_is_a_source_that_is_then_no_longer_needed(stored_run, stripes, settings):
    shutil.copytree(stored_run, "source")
    images, labels = stripes(20, side=24, seed=1)
    run = cnl.fit((images[..., 0], labels), model="source", **settings, out="run")
    assert run.metrics["accuracy"] > 0.9
    shutil.rmtree("source")
    pixels = torch.rand(2, 1, 24, 24)
    assert torch.equal(cnl.load("run")(pixels), run.model(pixels))


def test_a_runs_features_are_its_last_hidden_layer(stored_run, data):
    source, moved = cnl.load(stored_run), cnl.fit(data, model=stored_run, feature_blocks=1).model
    pixels = source.views(data.test.images)[0]
    assert torch.equal(moved.net[1].features(pixels), source.net[1][:-1](source.net[0](pixels)))


def test_only_the_last_layers_are_fine_tuned_if_asked(stored_run, data):
    source = cnl.load(stored_run).net[1].state_dict().values()
    tuned = cnl.fit(data, model=stored_run, finetune_layers=2, epochs=1).model
    after = list(tuned.net[1].features.state_dict().values())[2:]  # past the standardisation
    assert [torch.equal(*pair) for pair in zip(source, after, strict=False)] == [True] * 2 + [
        False
    ] * 4


def test_a_frozen_backbone_does_not_move_and_a_fine_tuned_one_does(data, local_backbone):
    settings = local_backbone("test_resnet")
    source = load_file(settings["weights"])

    def moved(run):
        state = run.model.net[1].features.backbone.state_dict()
        return {name for name, value in state.items() if not torch.equal(value, source[name])}

    assert not moved(cnl.fit(data, **settings))
    assert "conv1.0.weight" in moved(cnl.fit(data, **settings, epochs=1))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_probe_learns_and_opens_without_its_source(stripes, local_backbone, tmp_path, name):
    images, labels = stripes(30, noise=10)
    settings, data = local_backbone(name), cnl.load_data((images[..., 0], labels))
    run = cnl.fit(data, **settings, out="run")
    assert run.metrics["accuracy"] >= 0.9
    assert run.history[0]["images"] < run.history[-1]["images"] == round(0.8 * len(data.pool))
    (tmp_path / settings["weights"]).unlink()
    assert torch.equal(cnl.load("run")(data.test.images), run.model(data.test.images))


def test_a_timm_model_trains_from_scratch(data):
    run = cnl.fit(data, model="timm/test_resnet", pretrained=False, batch_size=16, epochs=10)
    assert run.metrics["accuracy"] >= 0.9


@pytest.mark.usefixtures("offline")
def test_weights_that_cannot_be_had_name_the_ways_on(data):
    with pytest.raises(cnl.InputError, match=r"no route.*weights=.*--model fastnet"):
        cnl.fit(data, model="timm/resnet18.a1_in1k")


def test_a_published_classifier_is_a_run(monkeypatch):
    net = timm.create_model("test_resnet.r160_in1k").eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)
    model, pixels = cnl.load("timm/test_resnet.r160_in1k"), torch.rand(2, 3, 160, 160)
    assert (model.classes[1], len(set(model.classes))) == ("goldfish", 1000)
    torch.testing.assert_close(model(pixels), net(2 * pixels - 1))


def test_a_source_may_be_an_ensemble_of_runs_that_were_themselves_moved(stored_run, data):
    member = {"model": str(stored_run), "finetune_layers": 1, "epochs": 1}
    source = cnl.fit(data, {"members": [member, member]}, out="source", report=False)
    before, after = (
        next(model.parameters())
        for model in (source.model, cnl.fit(data, model=source, epochs=1).model)
    )
    assert 0 < (after - before).abs().max() < 0.01  # no longer frozen

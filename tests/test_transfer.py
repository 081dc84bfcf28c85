import pytest
import timm
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import convnetlab as cnl


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("per_class", [5, 70])  # fewer images than features, and more
def test_the_head_is_scikit_learns_logistic_regression(hard_data, local_backbone, per_class):
    recipe = cnl.Recipe(**local_backbone("test_resnet"), head_penalty=0.1, per_class=per_class)
    model, train = cnl.fit(hard_data, recipe).model, recipe.sample.of(hard_data.train, 0)
    net = model.net[1]

    def features(images):
        return ((net.features(model.views(images.images)[0]) - net.mean) * net.gain).detach()

    reference = LogisticRegression(C=1 / (0.1 * len(train)), tol=1e-8, max_iter=1000)
    wanted = reference.fit(features(train).double(), train.labels).predict_proba(
        features(hard_data.test)
    )
    found = (model(hard_data.test.images) * model.temperature).softmax(1)
    torch.testing.assert_close(found.double(), torch.tensor(wanted), atol=0.01, rtol=0)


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
    assert run.history[0]["images"] < run.history[-1]["images"] == len(data.train)
    (tmp_path / settings["weights"]).unlink()
    assert torch.equal(cnl.load("run")(data.test.images), run.model(data.test.images))


def test_a_timm_model_trains_from_scratch(data):
    run = cnl.fit(data, model="timm/test_resnet", pretrained=False, batch_size=16, epochs=10)
    assert run.metrics["accuracy"] >= 0.9


def test_weights_that_cannot_be_had_name_the_ways_on(data, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(cnl.InputError, match=r"no route.*weights=.*--model fastnet"):
        cnl.fit(data, model="timm/resnet18.a1_in1k")


def test_a_published_classifier_is_a_run(monkeypatch):
    net = timm.create_model("test_resnet.r160_in1k").eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)
    model, pixels = cnl.load("timm/test_resnet.r160_in1k"), torch.rand(2, 3, 160, 160)
    assert (model.classes[1], len(set(model.classes))) == ("goldfish", 1000)
    torch.testing.assert_close(model(pixels), net(2 * pixels - 1))

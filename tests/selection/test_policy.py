from dataclasses import replace

import numpy as np
import pytest
import torch

import convnetlab as cnl
from convnetlab.models.backbones.timm import TimmFeatures
from convnetlab.selection.defaults import recipe_for_data
from convnetlab.selection.proxy import pretraining_may_help, run_proxy
from convnetlab.selection.search import ModelSearch
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware


def choose(data, **given):
    return cnl.fit(data, **{"steps": 1} | given).recipe


def tried(run):
    return {attempt.name: attempt for attempt in run.record.tried}


def dots(count, side):
    """The class is in one pixel near the top."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    images = rng.normal(0.5, 0.05, (count, side, side))
    images[np.arange(count), 1, 1] += 0.4 * (2 * labels - 1)
    return images.clip(0, 1), labels


@pytest.mark.usefixtures("small_backbones")
def test_easy_photos_get_a_probe_that_learns_from_all_but_the_test_set(stripes):
    run = cnl.fit(stripes(20, side=64, noise=5))
    assert not any(spec.recipe.training for spec in run.record.members or [run.record])
    assert run.metrics["accuracy"] == 1
    assert run.record.cost["training_images"] == 60 - run.metrics["count"]
    assert [attempt.outcome for attempt in run.record.tried].count("Chosen.") == 1


@pytest.mark.usefixtures("small_backbones")
def test_training_from_scratch_wins_where_features_fail_and_its_recipe_makes_it_again(monkeypatch):
    groups = TimmFeatures.groups
    monkeypatch.setattr(
        TimmFeatures, "groups", lambda net, x: groups(net, x.tril(-60))
    )  # half blind
    data = cnl.load_data(dots(60, side=20))
    run = cnl.fit(data, out="run")
    assert "fastnet" in run.recipe_text()
    assert run.metrics["accuracy"] >= 0.9
    assert "DINOv2-small at 112 px, patches head" in (run.path / "report.html").read_text("utf-8")
    again = cnl.fit(data, "run/recipe.toml")
    assert torch.equal(run.model(data.test.images), again.model(data.test.images))


@pytest.mark.usefixtures("small_backbones")
def test_the_test_set_changes_no_choice(stripes):
    data = cnl.load_data(stripes(12, side=48, noise=150))
    other = cnl.ImageSet(255 - data.test.images, data.test.labels.flip(0), data.classes)
    first, second = (cnl.fit(d) for d in (data, replace(data, test=other)))
    assert len(first.record.tried) > 1
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_a_large_set_gets_its_own_first_layer_unless_the_user_shapes_it(stripes):
    data = cnl.load_data(stripes(10_000, side=4))
    usual, own = (
        recipe_for_data({"model": "fastnet"} | given, data) for given in ({}, {"kernels": [5, 3]})
    )
    assert (usual["patterns"], own["patterns"]) == (16, 0)


def test_an_ensembles_recipe_makes_the_mean_of_its_members(hard_data, tiny):
    members = [tiny | {"use_val": True}, {"model": "mlp", "steps": 9, "use_val": True, "folds": 2}]
    run, pixels = cnl.fit(hard_data, {"members": members}, out="run"), hard_data.test.images
    mean = sum(cnl.fit(hard_data, cnl.Recipe(**m)).model(pixels).softmax(1) for m in members) / 2
    torch.testing.assert_close((run.model(pixels) * run.model.temperature).softmax(1), mean)
    assert torch.equal(cnl.fit(hard_data, "run/recipe.toml").model(pixels), cnl.load("run")(pixels))


def test_validation_images_join_only_after_they_have_served(hard_data, tiny):
    recipe, val = cnl.Recipe(**tiny).change(epochs=7, use_val=True), hard_data.val
    spoiled = replace(hard_data, val=cnl.ImageSet(val.images, (val.labels + 1) % 3, val.classes))
    first, second = cnl.fit(hard_data, recipe), cnl.fit(spoiled, recipe)
    assert [row["epoch"] for row in first.history] == [1, 2, 3, 4, 5, 6]
    assert first.history[-1]["train_loss"] == second.history[-1]["train_loss"]
    assert torch.equal(*(run.evidence.held_out.outputs.argmax(1) for run in (first, second)))
    assert not torch.equal(*(run.model.net[1][0].weight for run in (first, second)))


@pytest.mark.usefixtures("offline")
def test_without_weights_photos_get_an_error_and_small_images_a_warning(stripes, capsys):
    with pytest.raises(cnl.InputError, match="--model fastnet"):
        cnl.fit(stripes(5, side=64))
    run = cnl.fit(stripes(5, side=20))
    assert run.recipe.model == "fastnet"
    assert "Without pretrained weights" in capsys.readouterr().err
    assert "no route" in tried(run)["DINOv2-small at 112 px, patches head"].outcome


@pytest.mark.parametrize(("axis", "safe"), [(1, True), (2, False)])
def test_flips_are_used_only_where_a_mirror_image_keeps_its_class(axis, safe):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    saw = np.expand_dims(np.arange(16) % 4 - 1.5, [d for d in range(3) if d != axis])
    images = 0.5 + 0.15 * saw * (2 * labels[:, None, None] - 1) + rng.normal(0, 0.05, (400, 16, 16))
    assert choose(cnl.load_data((images.clip(0, 1), labels)))["flip"] is safe


def test_what_the_user_gives_stands(data):
    recipe = choose(data, steps=7, widths=[8], flip=True)
    assert (recipe["steps"], recipe["epochs"], recipe["widths"], recipe["flip"]) == (
        7,
        0,
        [8],
        True,
    )


def test_the_saved_recipe_makes_the_same_model_again(data):
    first = cnl.fit(data, epochs=2, out="run", report=False)
    again = cnl.fit(data, "run/recipe.toml")
    assert torch.equal(first.model(data.test.images), again.model(data.test.images))


def test_a_trial_net_that_learns_nothing_allows_no_flips():
    noise = np.random.default_rng(0).random((400, 8, 8))
    assert choose(cnl.load_data((noise, np.arange(400) % 2)))["flip"] is False


def test_a_trial_net_that_ignores_a_rare_class_does_not_make_the_data_look_easy():
    data = cnl.load_data((np.random.default_rng(0).random((300, 20, 20)), np.arange(300) < 6))
    proxy = run_proxy(ModelSearch(data, RunContext(0, Hardware.choose())))
    assert proxy.error > 0.2  # plainly counted, it would be 0.02
    assert pretraining_may_help(data, proxy)


def test_validation_images_that_are_copies_of_training_images_calibrate_nothing(hard_data, tiny):
    run = cnl.fit(replace(hard_data, val=hard_data.train.take(slice(30))), **tiny)
    assert run.model.temperature == 1
    assert "not calibrated" in run.record.notes[-1]


@pytest.mark.parametrize("has_up", [False, True])
def test_turns_are_used_only_where_the_images_have_no_up(has_up):
    """The class is the spacing of rings, or of stripes that lie across in one class only."""
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    rows, columns = np.indices((17, 17)) - 8
    shapes = [rows, columns] if has_up else [np.hypot(rows, columns) * k for k in (1, 0.4)]
    images = 0.5 + 0.3 * np.cos(2 * np.stack(shapes))[labels] + rng.normal(0, 0.1, (400, 17, 17))
    data = cnl.load_data((images.clip(0, 1), labels))
    proxy = run_proxy(ModelSearch(data, RunContext(0, Hardware.choose())))
    assert (proxy.has_mirror_images, proxy.has_no_up) == (True, not has_up)


def test_an_unknown_effort_is_refused_before_any_work(cli):
    outcome = cli("fit", "no-such-folder", "--effort", "bets")
    assert (outcome.status, "best" in outcome.err) == (2, True)


def test_the_best_effort_reads_large_files_with_more_pixels(write_folders, tmp_path, tiny):
    photos = write_folders(tmp_path / "photos", per_class=3, side=400)
    sizes = [cnl.fit(photos, effort=e, **tiny).model.input_size for e in ("normal", "best")]
    assert sizes == [(224, 224), (320, 320)]

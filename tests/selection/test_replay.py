"""The real policy and search on recorded scores: nothing is trained."""

import zlib

import pytest
import torch
from torch import nn

import convnetlab as cnl
from convnetlab.data.image_format import ImageFormat
from convnetlab.models.backbones import hub
from convnetlab.models.backbones.catalogue import BACKBONES
from convnetlab.selection.effort import EFFORTS
from convnetlab.selection.request import Request
from convnetlab.selection.search import ModelSearch
from convnetlab.selection.select import select_model
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.result import FitResult
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.deadline import NO_DEADLINE, Deadline, OutOfTimeError
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import UnavailableError

CLASSES = ("a", "b")


NAMES = {row.model: row.name for row in BACKBONES} | {"fastnet": "fastnet"}
SMALL, SIGLIP, CONVNEXT, BASE = "DINOv2-small", "SigLIP", "ConvNeXt-tiny", "DINOv2-base"


@pytest.fixture(autouse=True)
def _weights_at_hand(monkeypatch):
    monkeypatch.setattr(hub, "cached_weights", lambda *_: "at hand")
    monkeypatch.setattr("convnetlab.selection.policy.run_proxy", lambda *_: None)


def photos(train=240, val=60, side=224):
    def images(count, seed):
        pixels = torch.randint(256, (count, 1, 4, 4), generator=torch.manual_seed(seed))
        return cnl.ImageSet(pixels.byte(), torch.arange(count) % 2, CLASSES)

    image_format = ImageFormat(channels=1, height=side, width=side)
    return cnl.Splits(images(train, 0), images(val, 1), images(10, 2), image_format)


def replayed(errors, last_layer_loss=1.0):
    """A `fit` whose held-out predictions have the recorded error, or that raises the record.

    Models err independently. One without a record guesses.
    """

    def fit(recipe, data, context):
        name = NAMES[recipe.model] + " tuned" * recipe.get("finetune", False)
        error = errors(name, data) if callable(errors) else errors.get(name, 0.5)
        if isinstance(error, Exception):
            raise error
        is_val_only = recipe.training and not recipe["folds"]
        rows = torch.arange(len(data.train) if is_val_only else 0, len(data.pool))
        order = torch.randperm(len(rows), generator=torch.manual_seed(zlib.crc32(name.encode())))
        answers = data.task.targets(data.pool.labels[rows] ^ (order < error * len(rows)))
        if recipe.training:
            recipe = recipe.change(flip=False, translate=0)  # leaves nothing to try TTA with
        return FitResult(
            cnl.Classifier(
                nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()), data.task, data.format
            ),
            ModelSpec.for_data(recipe, data),
            data.pool.predicted(error + (1 - 2 * error) * answers, rows),
            history=[],
            class_counts=data.pool.class_counts(),
            passes=0,
            last_layer_loss=last_layer_loss,
        )

    return fit


def search_on(data, fit, effort="normal", deadline=NO_DEADLINE):
    """Return the winner, the models in the order in which they were tried, and the log."""
    search = ModelSearch(data, RunContext(0, Hardware.choose("cpu"), deadline), fit)
    winner = select_model(Request({}), search, EFFORTS[effort])
    return winner, [one.name.split()[0] for one in search.log.outcomes], search.log


def members(winner):
    return {NAMES[one.spec.recipe.model] for one in winner.result.members or [winner.result]}


def test_quick_is_one_guess_and_normal_stops_there_if_few_errors_are_left():
    assert search_on(photos(), replayed({SMALL: 0.3}), "quick")[1] == [SMALL]
    assert search_on(photos(), replayed({SMALL: 0.02}))[1] == [SMALL]


def test_no_errors_among_few_images_are_no_reason_to_stop():
    assert SIGLIP in search_on(photos(16, 4), replayed({SMALL: 0.0}))[1]


@pytest.mark.parametrize(("ratio", "order"), [(1, [SIGLIP, CONVNEXT]), (2, [CONVNEXT, SIGLIP])])
def test_the_first_guess_decides_what_comes_next_and_unlike_models_join(ratio, order):
    errors = {SMALL: 0.25, order[0]: 0.18, order[1]: 0.2}
    winner, tried, _ = search_on(photos(), replayed(errors, ratio))
    assert tried == [SMALL, *order]
    assert members(winner) == errors.keys()
    assert winner.error < 0.16


def test_a_backbone_that_adds_nothing_ends_a_normal_search_but_not_the_best():
    fit = replayed({SMALL: 0.2, BASE: 0.01})
    winner, tried, _ = search_on(photos(), fit)
    assert (members(winner), tried) == ({SMALL}, [SMALL, SIGLIP])
    assert BASE in members(search_on(photos(), fit, "best")[0])


@pytest.mark.parametrize("side", [32, 64])
@pytest.mark.parametrize("better", [SMALL, "fastnet"])
def test_on_small_images_both_families_get_a_full_trial(side, better):
    errors = {SMALL: 0.45, "fastnet": 0.45} | {better: 0.1}
    winner, tried, _ = search_on(photos(side=side), replayed(errors))
    assert {SMALL, "fastnet"} <= set(tried)
    assert winner.error == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("error", "wins"), [(0.05, True), (0.5, False)])
def test_fine_tuning_wins_only_if_it_is_better(error, wins):
    fit = replayed({SMALL: 0.3, "ResNet-18 tuned": error}, last_layer_loss=2)
    winner, tried, _ = search_on(photos(900, 200), fit)
    assert "ResNet-18" in tried
    assert ("ResNet-18" in members(winner)) == wins


def test_work_beyond_the_effort_is_named_and_not_done():
    _, tried, log = search_on(photos(1500, 200), replayed({SMALL: 0.07}))
    assert SIGLIP not in tried
    assert any("no room for SigLIP" in note for note in log.notes)


@pytest.mark.parametrize(("look", "goes_on"), [(0.11, True), (0.16, False)])
def test_a_costly_backbone_must_show_promise_on_a_first_look(look, goes_on):
    fit = replayed(lambda name, _: look if name == SMALL else 0.1)
    _, tried, _ = search_on(photos(30_000, 2000, side=20), fit)
    assert tried.count(SMALL) == 1 + goes_on


def test_a_new_row_of_the_catalogue_is_tried(monkeypatch):
    row = BACKBONES[0]._replace(name="New", model="timm/convnext_nano", role="objects")
    monkeypatch.setattr("convnetlab.models.backbones.catalogue.BACKBONES", (*BACKBONES, row))
    monkeypatch.setitem(NAMES, row.model, row.name)
    assert "New" in members(search_on(photos(), replayed({SMALL: 0.3, "New": 0.01}))[0])


def test_a_first_look_serves_if_there_is_no_time_for_all_the_images():
    fit = replayed(lambda _, data: OutOfTimeError(2, 1) if len(data.val) else 0.0)
    winner, _, log = search_on(data := photos(1400, 200), fit)
    assert log.outcomes[0].reason == "It would not fit the budget."
    assert winner.result.class_counts.tolist() == [500, 500]
    rows = find_rows(winner.held_out.ids, data.pool.ids)
    assert torch.equal(data.pool.labels[rows], winner.held_out.answers)


def test_without_the_hub_it_asks_once_and_goes_on_with_what_is_at_hand(monkeypatch):
    monkeypatch.setattr(hub, "cached_weights", lambda name, *_: "convnext" in name)
    asked = []

    def errors(name, _):
        asked.append(name)
        return 0.2 if name == CONVNEXT else UnavailableError("no route")

    winner, _, log = search_on(photos(), replayed(errors))
    assert (members(winner), asked) == ({CONVNEXT}, [SMALL, CONVNEXT])
    assert "Some pretrained weights could not be downloaded." in log.notes


def test_a_budget_is_not_risked_on_a_further_download(monkeypatch):
    monkeypatch.setattr(hub, "cached_weights", lambda *_: None)
    fit = replayed({SMALL: 0.3, SIGLIP: 0.01})
    winner, _, log = search_on(photos(), fit, deadline=Deadline.after(1000))
    assert members(winner) == {SMALL}
    assert "no download" in log.outcomes[1].reason


def test_the_recipe_of_a_first_look_can_be_fitted_on_all_the_images():
    fit = replayed(lambda _, data: OutOfTimeError(2, 1) if len(data.val) else 0.0)
    assert search_on(photos(7000, 200), fit)[0].result.spec.recipe["head"] == "softmax"


def test_a_net_with_no_errors_on_few_images_does_not_shut_out_other_backbones():
    fit = replayed({SMALL: 0.08, "fastnet": 0.0})
    assert SIGLIP in search_on(photos(200, 40, side=64), fit)[1]


@pytest.mark.parametrize(("error", "second"), [(0.3, "SigLIP at 160"), (0.045, "ConvNeXt")])
def test_more_errors_buy_more_work_and_a_smaller_size_may_fit(error, second):
    _, _, log = search_on(photos(800, 100), replayed({SMALL: error}))
    assert log.outcomes[1].name.startswith(second)


def test_under_a_budget_a_backbone_that_is_far_too_slow_is_not_even_loaded(monkeypatch):
    monkeypatch.setattr("convnetlab.models.predictor.Predictor.seconds_per_image", lambda *_: 1)
    _, tried, _ = search_on(photos(), replayed({SMALL: 0.3}), deadline=Deadline.after(300))
    assert tried == [SMALL, CONVNEXT]

"""The real policy and search on recorded scores: nothing is trained, and no decision is patched."""

import pytest
import torch
from torch import nn

import convnetlab as cnl
from convnetlab.data.image_format import ImageFormat
from convnetlab.models.backbones.base import ALL, LAST
from convnetlab.models.backbones.catalogue import BACKBONES
from convnetlab.selection.policy import select_model
from convnetlab.selection.request import Request
from convnetlab.selection.search import ModelSearch
from convnetlab.tasks.predictions import find_rows
from convnetlab.training.context import RunContext
from convnetlab.training.result import FitResult
from convnetlab.training.spec import ModelSpec
from convnetlab.utils.deadline import OutOfTimeError
from convnetlab.utils.device import Hardware

CLASSES = ("a", "b")


def photos(train, val, side=64):
    def images(count, seed):
        pixels = torch.randint(256, (count, 1, side, side), generator=torch.manual_seed(seed))
        return cnl.ImageSet(pixels.byte(), torch.arange(count) % 2, CLASSES)

    image_format = ImageFormat(channels=1, height=side, width=side)
    return cnl.Splits(images(train, 0), images(val, 1), images(10, 2), image_format)


def replayed(error_of, view=LAST):
    """A `fit` whose held-out predictions have the recorded error, or that raises the record."""

    def fit(recipe, data, context):
        if isinstance(error := error_of(recipe, data), Exception):
            raise error
        task, rows = (
            data.task,
            torch.arange(len(data.train) if recipe.training else 0, len(data.pool)),
        )
        is_wrong = torch.rand(len(rows), generator=torch.manual_seed(3)).argsort() < error * len(
            rows
        )
        outputs = 0.1 + 0.8 * task.targets(data.pool.labels[rows] ^ is_wrong)
        if recipe.training:
            recipe = recipe.change(flip=False, translate=0)  # leaves nothing to try TTA with
        return FitResult(
            cnl.Classifier(nn.Identity(), task, data.format),
            ModelSpec.for_data(recipe, data),
            data.pool.predicted(outputs, rows),
            history=[],
            class_counts=data.pool.class_counts(),
            passes=0,
            feature_view="" if recipe.training else view,
        )

    return fit


def search_on(data, fit):
    search = ModelSearch(data, RunContext(0, Hardware.choose("cpu")), fit)
    winner = select_model(Request({}), search)
    return winner, {attempt.name: attempt.outcome for attempt in search.log.attempts(winner)}


def unusual(fine_tuned):
    """Neighbours do far worse than a linear head."""
    return lambda recipe, _: (
        fine_tuned if recipe.training else 0.45 if recipe["head"] == "knn" else 0.3
    )


@pytest.mark.parametrize(("error", "wins"), [(0.1, True), (0.5, False)])
def test_unusual_photos_get_fine_tuning_which_wins_only_if_it_is_better(error, wins):
    winner, tried = search_on(photos(40, 60), replayed(unusual(error), ALL))
    assert {"ResNet-18 at 128 px, softmax", "DINOv2-small at 154 px, fine-tuned"} <= tried.keys()
    assert ("fine-tuned" in winner.name) == wins


@pytest.mark.parametrize(("val", "view"), [(40, ALL), (60, LAST)])
def test_fine_tuning_needs_both_cause_and_enough_images_to_judge_it(val, view):
    _, tried = search_on(photos(40, val), replayed(unusual(0.1), view))
    assert not any("fine-tuned" in name for name in tried)


def test_larger_sizes_are_tried_while_they_gain():
    errors = {112: 0.2, 154: 0.1, 196: 0.03}
    winner, tried = search_on(photos(80, 20), replayed(lambda recipe, _: errors[recipe["size"]]))
    assert list(tried) == [f"DINOv2-small at {size} px, softmax" for size in errors]
    assert winner.result.spec.size == (196, 196)


def test_a_new_row_of_the_catalogue_is_tried(monkeypatch):
    row = BACKBONES[0]._replace(name="ConvNeXt", model="timm/convnext_tiny", sizes=(160,))
    monkeypatch.setattr("convnetlab.models.backbones.catalogue.BACKBONES", (*BACKBONES, row))
    fit = replayed(lambda recipe, _: 0.01 if recipe.model == row.model else 0.2)
    assert search_on(photos(80, 20), fit)[0].name == "ConvNeXt at 160 px, softmax"


def test_a_first_look_serves_if_there_is_no_time_for_all_the_images():
    fit = replayed(lambda _, data: OutOfTimeError(2, 1) if len(data.val) else 0.0)
    winner, tried = search_on(data := photos(1400, 200, side=48), fit)
    assert tried[winner.name] == "It would not fit the budget."
    assert winner.result.class_counts.tolist() == [500, 500]
    rows = find_rows(winner.held_out.ids, data.pool.ids)
    assert torch.equal(data.pool.labels[rows], winner.held_out.answers)

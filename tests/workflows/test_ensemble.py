from dataclasses import replace

import pytest
import torch

import convnetlab as cnl
from convnetlab.tasks.predictions import Predictions
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.ensemble import accuracy_by_members, select_greedily


@pytest.fixture(scope="module")
def members(hard_data, tiny):
    recipes = [tiny, {"model": "mlp", "steps": 9}, {"model": "fastnet", "steps": 5, "flip": False}]
    return [cnl.fit(hard_data, recipe) for recipe in recipes]


def test_it_averages_probabilities_of_unlike_nets_and_is_a_run_like_any(members, hard_data):
    run, images = cnl.ensemble(members, out="all"), hard_data.test.images
    wanted = torch.stack([member.model(images).softmax(1) for member in members]).mean(0)
    wanted = (wanted.log() / run.model.temperature).softmax(1)
    torch.testing.assert_close(cnl.load("all")(images).softmax(1), wanted)
    assert cnl.evaluate("all", hard_data)["accuracy"] == pytest.approx(
        run.metrics["accuracy"], abs=0.02
    )
    assert [row["members"] for row in run.metrics["by_members"]] == [1, 2, 3]
    assert "Accuracy against members" in cnl.report("all").read_text("utf-8")

    nested = cnl.ensemble(["all", members[0]])
    torch.testing.assert_close(
        (nested.model(images) * nested.model.temperature).softmax(1),
        (wanted + members[0].model(images).softmax(1)) / 2,
    )


def test_it_pictures_its_own_mistakes(members, hard_data):
    evidence = cnl.ensemble(members).evidence
    rows = evidence.thumbnail_rows
    wrong = (evidence.test.outputs.argmax(1) != evidence.test.labels).nonzero()[:, 0]
    assert set(rows.tolist()) > set(wrong.tolist()) > set()
    assert torch.equal(evidence.thumbnails, hard_data.test.images[rows])


def test_members_may_read_files_at_different_sizes(photos, tiny):
    runs = [cnl.fit(cnl.load_data(photos, image_size=side), **tiny) for side in (12, 16)]
    run = cnl.ensemble(runs)
    assert run.model.input_size == (16, 16)
    assert cnl.evaluate(run, photos)["count"] == run.metrics["count"]


def test_runs_with_different_test_sets_are_refused(stripes, tiny):
    for others in (cnl.load_data(stripes(9), split_seed=1), stripes(9, seed=1)):
        with pytest.raises(cnl.InputError, match="different test images"):
            cnl.ensemble([cnl.fit(stripes(9), **tiny), cnl.fit(others, **tiny)])


def test_selection_refuses_validation_images_that_a_member_trained_on(members, hard_data, tiny):
    swapped = replace(hard_data, train=hard_data.val, val=hard_data.train)
    with pytest.raises(cnl.InputError, match="no member trained on"):
        cnl.ensemble([members[0], cnl.fit(swapped, **tiny)], select=True)


TASK = SingleLabel(("a", "b"))


def of_class_zero(*rows):
    chances = torch.tensor(rows)
    return torch.stack([chances, 1 - chances], 2)


def test_greedy_selection_takes_complements_and_leaves_the_bad():
    probabilities = of_class_zero([0.1, 0.1], [0.9, 0.4], [0.4, 0.8])
    labels, ids = torch.tensor([0, 0]), torch.arange(2)
    assert select_greedily([Predictions(TASK, own, labels, ids, ids) for own in probabilities]) == [
        1,
        2,
    ]


def test_the_curve_over_subsets():
    probabilities = of_class_zero([0.9, 0.4], [0.4, 0.9], [0.15, 0.3])
    assert accuracy_by_members(TASK, probabilities, torch.tensor([0, 0])) == [
        {"members": 1, "accuracy": pytest.approx(1 / 3), "low": 0, "high": 0.5},
        {"members": 2, "accuracy": pytest.approx(2 / 3), "low": 0.5, "high": 1},
        {"members": 3, "accuracy": 0.5, "low": 0.5, "high": 0.5},
    ]

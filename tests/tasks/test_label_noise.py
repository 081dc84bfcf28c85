import pytest
import torch

from convnetlab.tasks.label_noise import LabelNoise
from convnetlab.tasks.predictions import Predictions
from convnetlab.tasks.single_label import SingleLabel

TASK = SingleLabel(tuple("abcd"))


def predictions(rate, count=10_000, gap=2.5):
    """A model that errs on a tenth of the images, calibrated on labels of which some are wrong."""
    truth = torch.arange(count) % 4
    logits = gap * (gap * TASK.targets(truth) + torch.randn(count, 4))
    is_wrong = torch.rand(count) < rate
    labels = (truth + is_wrong * torch.randint(1, 4, (count,))) % 4
    outputs = TASK.activate(logits / TASK.calibrate(logits, labels).temperature)
    return Predictions(TASK, outputs, labels, torch.arange(count), torch.arange(count)), is_wrong


@pytest.mark.parametrize("rate", [0.02, 0.05, 0.2])
def test_the_rate_of_wrong_labels_is_found_and_their_chances_are_calibrated(rate):
    held_out, is_wrong = predictions(rate)
    noise = LabelNoise.fit(held_out)
    assert noise.rate == pytest.approx(rate, rel=0.3)
    chances = noise.chance_wrong(held_out)
    likely = chances > 0.5
    assert abs(chances[likely].mean() - is_wrong[likely].float().mean()) < 0.08


def test_a_models_own_mistakes_are_not_counted_as_wrong_labels():
    held_out, _ = predictions(0)
    noise = LabelNoise.fit(held_out)
    assert (~held_out.is_right).sum() > 700
    assert noise.rate < 0.003
    assert (noise.chance_wrong(held_out) > 0.5).sum() <= 10


def test_favour_to_a_rare_class_does_not_look_like_wrong_labels():
    labels, rows = (torch.arange(6000) % 20 == 0).long(), torch.arange(6000)
    task = SingleLabel(("usual", "rare"))
    evidence = 1.5 * (1.5 * task.targets(labels) + torch.randn(6000, 2))  # as if equally common
    assert (
        LabelNoise.fit(Predictions(task, task.activate(evidence), labels, rows, rows)).rate < 0.003
    )

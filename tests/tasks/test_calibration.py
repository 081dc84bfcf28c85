import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve

import convnetlab as cnl
from convnetlab.tasks.calibration import by_threshold, confidence_bins, fit_temperature
from convnetlab.tasks.single_label import SingleLabel


@pytest.mark.parametrize("planted", [0.4, 3])
def test_the_temperature_undoes_a_planted_scale(planted):
    logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits * planted, labels) == pytest.approx(planted, rel=0.06)


def test_a_few_right_answers_do_not_imply_certainty():
    logits = torch.tensor([[1.0, -1.0]] * 8)
    confidence = (logits / fit_temperature(logits, torch.zeros(8).long())).softmax(1)[0, 0]
    assert confidence == pytest.approx(0.95, abs=0.01)
    assert fit_temperature(10 * logits, torch.zeros(8).long()) == 1  # nor do they imply doubt


@pytest.mark.parametrize(("balance", "prior"), [(0, 0.05), (0.5, 0.275), (1, 0.5)])
def test_balancing_gives_bayes_rule_for_the_new_mix(balance, prior):
    """Two Gaussians at ±1, for which the log-odds are 2x plus those of the prior."""
    labels = (torch.rand(40_000) < 0.05).long()
    x = torch.randn(len(labels)) + 2 * labels - 1
    logits = 3 * torch.stack([torch.zeros_like(x), 2 * x + np.log(0.05 / 0.95)], 1)
    offsets = (
        SingleLabel(("a", "b")).calibrate(logits, labels, labels.bincount(), balance).offsets / 3
    )
    wanted = np.log(prior / (1 - prior)) - np.log(0.05 / 0.95)
    assert offsets[1] - offsets[0] == pytest.approx(wanted, abs=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_by_default_a_rare_class_is_not_given_up(seed):
    """Bayes' rule gives a balanced accuracy of 0.75 for the default mix, and 0.57 for the data's.

    It is measured on fresh images: each of the run's 30 rare test images would move it by 0.017.
    """
    rng = np.random.default_rng(seed)

    def draw(labels):
        noise = rng.normal(0, 0.1, (len(labels), 4, 4))
        return (0.5 + 0.04 * labels[:, None, None] + noise).clip(0, 1)

    labels, truth = (np.arange(3000) % 20 == 0).astype(int), np.arange(10_000) % 2
    data, fresh = (draw(labels), labels), torch.from_numpy(draw(truth))[:, None].float()

    def balanced_accuracy(**changes):
        model = cnl.fit(data, model="mlp", hidden=[32], epochs=8, lr=0.01, **changes).model
        return np.mean(model.probabilities(fresh).argmax(1).numpy() == truth)

    assert balanced_accuracy() > balanced_accuracy(balance=0) + 0.08


def test_reliability_equals_scikit_learns():
    confidence = torch.rand(500)
    right = torch.rand(500) < confidence
    accuracies, means = calibration_curve(right, confidence, n_bins=10)
    bins = confidence_bins(confidence)
    assert [right[rows].double().mean() for rows in bins] == pytest.approx(accuracies)
    assert [confidence[rows].mean() for rows in bins] == pytest.approx(means)


def test_a_threshold_keeps_ties_together():
    found = by_threshold(torch.tensor([0.5, 1, 0.75, 0.75]), torch.tensor([0, 1, 1, 0]).bool())
    wanted = [[1, 0.75, 0.5], [0.25, 0.75, 1], [1, 2 / 3, 0.5]]
    torch.testing.assert_close(torch.stack(found), torch.tensor(wanted))

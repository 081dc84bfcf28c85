import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sk

from convnetlab.metrics import confusion_matrix, fit_temperature, score, worst_mistakes


def test_scores_equal_scikit_learns():
    labels = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 300, replacement=True)
    predicted = torch.where(torch.rand(300) < 0.7, labels, torch.randint(3, (300,)))
    found = score(predicted, labels, ("a", "b", "c"))
    wilson = binomtest(int((predicted == labels).sum()), 300).proportion_ci(method="wilson")
    assert found["accuracy"] == sk.accuracy_score(labels, predicted)
    assert found["interval"] == pytest.approx(list(wilson))
    assert found["balanced_accuracy"] == pytest.approx(
        sk.balanced_accuracy_score(labels, predicted)
    )
    assert found["majority_baseline"] == sk.accuracy_score(labels, [0] * 300)
    for key, reference in {"recall": sk.recall_score, "precision": sk.precision_score}.items():
        assert [row[key] for row in found["by_class"]] == list(
            reference(labels, predicted, average=None)
        )
    assert (
        confusion_matrix(predicted, labels, 3).numpy() == sk.confusion_matrix(labels, predicted)
    ).all()


def test_a_class_without_test_images_does_not_count():
    found = score(torch.tensor([0, 2]), torch.tensor([0, 1]), ("a", "b", "c"))
    assert (found["balanced_accuracy"], found["by_class"][2]["recall"]) == (0.5, None)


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


def test_mistakes_come_most_confident_first():
    probabilities = torch.tensor([[0.6, 0.4], [0.99, 0.01], [0.1, 0.9]])
    assert worst_mistakes(probabilities, torch.tensor([1, 0, 0])).tolist() == [2, 0]

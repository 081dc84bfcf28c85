import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sk

from convnetlab.tasks.metrics import classification_metrics, confusions
from convnetlab.tasks.predictions import Predictions
from convnetlab.tasks.single_label import SingleLabel


def test_scores_equal_scikit_learns():
    labels = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 300, replacement=True)
    predicted = torch.where(torch.rand(300) < 0.7, labels, torch.randint(3, (300,)))
    found = classification_metrics(predicted, labels, ("a", "b", "c"), torch.arange(300))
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
    matrix = sk.confusion_matrix(labels, predicted)
    assert confusions(predicted, labels) == {cell: n for cell, n in np.ndenumerate(matrix) if n}


def test_a_class_without_test_images_does_not_count():
    found = classification_metrics(
        torch.tensor([0, 2]), torch.tensor([0, 1]), ("a", "b", "c"), torch.arange(2)
    )
    assert (found["balanced_accuracy"], found["by_class"][2]["recall"]) == (0.5, None)


def test_mistakes_come_most_confident_first():
    probabilities = torch.tensor([[0.6, 0.4], [0.99, 0.01], [0.1, 0.9]])
    labels, ids = torch.tensor([1, 0, 0]), torch.arange(3)
    predictions = Predictions(SingleLabel(("a", "b")), probabilities, labels, ids, ids)
    assert predictions.worst_mistakes().tolist() == [2, 0]

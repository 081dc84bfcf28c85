"""The contract of a task, and that the rest of the package needs no more than it."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convnetlab as cnl
from convnetlab import tasks
from convnetlab.tasks.base import Task
from convnetlab.tasks.calibration import Calibration
from convnetlab.tasks.metrics import accuracy_of
from convnetlab.tasks.single_label import SingleLabel


class Tags(Task):
    """Any number of labels for an image, joined by `+`: as unlike single labels as can be."""

    name, chance = "tags", 0.5

    @classmethod
    def accepts(cls, labels):
        return any("+" in label for label in labels)

    @classmethod
    def from_labels(cls, labels, order=()):
        return cls(tuple(sorted({tag for label in labels for tag in label.split("+")})))

    def encode(self, labels):
        return torch.tensor([[c in label.split("+") for c in self.classes] for label in labels])

    def spell(self, labels):
        return ["+".join(np.array(self.classes)[row]) for row in labels.numpy()]

    def strata(self, labels):
        return labels.long().argmax(1)

    def targets(self, labels):
        return labels.float()

    def sample_losses(self, logits, targets):
        return (F.softplus(logits) - logits * targets).sum(-1)

    def sampled_loss(self, logits, generator):
        drawn = torch.bernoulli(logits.detach().sigmoid(), generator=generator)
        return self.sample_losses(logits, drawn).sum()

    def calibrate(self, logits, labels, counts=None, balance=0):
        return Calibration(1.0, torch.zeros(len(self.classes)))

    def activate(self, logits):
        return logits.sigmoid()

    def to_logits(self, outputs):
        return outputs.logit(1e-7)

    def decide(self, outputs):
        return outputs > 0.5

    def confidence(self, outputs):
        return self.likelihood(outputs, self.decide(outputs))

    def close_calls(self, logits):
        return logits.abs().amin(1) < 0.05

    def is_right(self, answers, labels):
        return (answers == labels).all(-1)

    def likelihood(self, outputs, labels):
        return outputs.where(labels, 1 - outputs).prod(1)

    def metrics(self, outputs, labels, groups):
        return accuracy_of(self.is_right(self.decide(outputs), labels), groups)

    def describe(self, metrics, held_out):
        return [f"All tags are right for {metrics['accuracy']:.0%}"]

    def log_odds_against(self, logits, labels):
        return (-logits.where(labels, -logits)).logsumexp(1)

    def margin(self, logits, labels):
        return logits.where(labels, -logits).amin(1)


@pytest.mark.parametrize("kind", [*tasks.TASKS.values(), Tags])
def test_a_tasks_methods_agree_with_each_other(kind):
    texts = ["a", "b", "a+c" if kind.accepts(["a+c"]) and not kind.accepts(["a"]) else "c"] * 20
    task = kind.from_labels(texts)
    labels, logits = task.encode(texts), 2 * torch.randn(len(texts), len(task.classes))
    outputs, targets = task.activate(logits), task.targets(labels)
    assert task.spell(labels) == texts
    assert torch.equal(task.decide(targets), labels)
    assert torch.equal(task.answer(logits), task.decide(outputs))
    assert torch.equal(task.margin(logits, labels) > 0, task.is_right(task.answer(logits), labels))
    losses = task.sample_losses(logits, targets)
    torch.testing.assert_close(losses, -task.likelihood(outputs, labels).log(), atol=1e-4, rtol=0)
    torch.testing.assert_close(task.loss(logits, targets), losses.mean())
    torch.testing.assert_close(task.activate(task.to_logits(outputs)), outputs)
    mean = (outputs + outputs.flip(0)) / 2
    torch.testing.assert_close(task.activate(task.average([logits, logits.flip(0)])), mean)
    torch.testing.assert_close(task.activate(0 * logits), torch.full_like(logits, task.chance))


@pytest.fixture
def tagged(monkeypatch, stripes, write_images):
    """Stripes across, stripes down or both, with the row that makes `Tags` a task."""
    monkeypatch.delitem(tasks.TASKS, "single")
    monkeypatch.setitem(tasks.TASKS, "tags", Tags)
    monkeypatch.setitem(tasks.TASKS, "single", SingleLabel)
    images, labels = stripes(50)
    images[2::3] = (images[0::3].astype(int) + images[1::3] - 128).clip(0, 255)[::-1]
    names = [f"{label.replace('plain', 'across+down')}/{n}.png" for n, label in enumerate(labels)]
    return write_images("tagged", dict(zip(names, images, strict=True)))


def test_a_new_task_is_one_class_and_one_row(tagged, cli):
    first = cli("fit", tagged, "--model=lenet", "--epochs=15", "--set=mixup=0.1", "--out=a")
    assert re.match("All tags are right for (9.|100)%", first.out), first.err
    assert first.out.splitlines()[0] in Path("a/report.html").read_text("utf-8")
    probe = cnl.fit(tagged, model="a")
    both = cnl.ensemble(["a", probe])
    assert (both.model.classes, both.record.task) == (("across", "down"), "tags")
    assert cnl.evaluate(both, tagged)["accuracy"] == both.metrics["accuracy"] > 0.9
    answers = [row["label"] for row in cnl.predict("a", tagged / "across+down")]
    assert answers.count("across+down") > 45


def test_only_tasks_turn_logits_into_probabilities_or_answers():
    not_about_logits = {
        "data/grouping/graph.py",
        "data/readers/arrays.py",
        "models/backbones/heads.py",
        "models/backbones/patches.py",
    }
    root, banned = (
        Path(cnl.__file__).parent,
        {"softmax", "log_softmax", "argmax", "cross_entropy", "one_hot"},
    )
    found = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in banned
    }
    assert {name for name in found if not name.startswith("tasks/")} == not_about_logits

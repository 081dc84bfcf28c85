"""Advice on what to do next with a run."""

from collections.abc import Iterator
from typing import NamedTuple

from convnetlab.runs.findings import FEW_IMAGES, SUSPECTS_IN_A_RUN
from convnetlab.runs.run import RunResults
from convnetlab.tasks.caveats import headline
from convnetlab.tasks.metrics import confusions
from convnetlab.tasks.predictions import supports_thresholds
from convnetlab.utils.errors import some

SURE = 0.9
"""The confidence from which an answer counts as sure."""

_MIN_TEST_IMAGES_PER_CLASS = 3


class Advice(NamedTuple):
    """One suggestion. Its `weight` is roughly the accuracy that is at stake."""

    weight: float
    title: str
    reason: str
    section: str
    """The section of the page that holds the evidence."""


def advise(run: RunResults) -> list[Advice]:
    """Return the three suggestions with the most weight."""
    rules = _reliability_advice, _label_advice, _class_advice, _learning_curve_advice, _usage_advice
    return sorted((advice for rule in rules for advice in rule(run)), reverse=True)[:3]


def _reliability_advice(run: RunResults) -> Iterator[Advice]:
    metrics, first = run.metrics, headline(run.metrics)
    (low, high), count = first["interval"], first["count"]
    if low <= first["majority_baseline"] and first["balanced_accuracy"] < 0.75:
        reason = (
            f"Always naming the commonest class scores {first['majority_baseline']:.1%}, and "
            "these results do not show that the model is better."
        )
        yield Advice(3, "Do not rely on this model yet", reason, "classes")
    if leaks := int(run.evidence.test_leaks.sum()):
        reason = (
            f"The model has seen a copy, or another of the group, of {_images(leaks)} in the "
            "test set, which therefore show nothing."
        )
        weight = 5 * leaks / metrics["count"]
        yield Advice(weight, "Take the copies out of the test set", reason, "data")
    if high - low > 0.08:
        groups = first.get("groups", count)
        is_grouped = groups < count / 2
        reason = (
            f"With {f'{groups:,} groups of images' if is_grouped else _images(count)} to test on, "
            f"the accuracy could be anywhere from {low:.0%} to {high:.0%}. Four times as many "
            "would halve that range."
        )
        title = f"Test on more {'groups' if is_grouped else 'images'}"
        yield Advice((high - low) / 4, title, reason, "classes")


def _label_advice(run: RunResults) -> Iterator[Advice]:
    found, total = run.record.findings, sum(run.record.data.counts.values())
    if sure := [suspect for suspect in found.training_suspects() if suspect.is_likely_wrong]:
        count = _images(len(sure)) + " or more" * (len(found.suspect_labels) >= SUSPECTS_IN_A_RUN)
        reason = (
            f"A model that had not seen them firmly disputes the labels of {count}. "
            f"{sure[0].path} is labelled {sure[0].label} but looks like {sure[0].suggested}."
        )
        yield Advice(2 * len(sure) / found.judged, "Check the doubtful labels", reason, "data")
    if found.conflicts:
        reason = f"The same picture has different labels, as in {some(found.conflicts[0], 2)}."
        weight = 0.01 + 4 * len(found.conflicts) / total
        yield Advice(weight, "Give copies one label", reason, "data")
    if found.skipped:
        name, why = next(iter(found.skipped.items()))
        reason = f"{_images(len(found.skipped))} could not be used, such as {name}: {why}."
        yield Advice(
            len(found.skipped) / total, "Mend the files that were left out", reason, "data"
        )


def _class_advice(run: RunResults) -> Iterator[Advice]:
    record, evidence = run.record, run.evidence
    tested = [(row["recall"], k) for k, row in enumerate(run.metrics["by_class"]) if row["count"]]
    recall, weakest = min(tested)
    gap = run.metrics["balanced_accuracy"] - recall
    if gap > 0.02 and run.metrics["by_class"][weakest]["count"] >= _MIN_TEST_IMAGES_PER_CLASS:
        cells = confusions(evidence.test.answers, evidence.test.labels)
        confused_with = next(answer for truth, answer in cells if truth == weakest != answer)
        reason = (
            f"It is the weakest class: the model finds {recall:.0%} of it, after "
            f"{_images(record.data.train_class_counts[weakest])} to train on, and most often takes "
            f"it for {record.classes[confused_with]}."
        )
        yield Advice(gap / 2, f"Add images of {record.classes[weakest]}", reason, "classes")
    if small := list(record.findings.small_classes):
        reason = f"There are fewer than {FEW_IMAGES} images of {some(small, 3)}."
        yield Advice(len(small) / len(record.classes) / 4, "Fill the tiny classes", reason, "data")


def _learning_curve_advice(run: RunResults) -> Iterator[Advice]:
    if len(run.history) < 2 or "val_accuracy" not in run.history[-1]:
        return
    before, last = run.history[-2:]
    if "images" in last and (gain := last["val_accuracy"] - before["val_accuracy"]) > 0.005:
        reason = (
            f"Going from {before['images']:,.0f} to {last['images']:,.0f} training images gained "
            f"{100 * gain:.1f} points, so more should gain more."
        )
        yield Advice(gain, "Collect more images", reason, "learning")
    if "epoch" in last and (gap := last["train_accuracy"] - last["val_accuracy"]) > 0.03:
        reason = (
            f"The model gets {last['train_accuracy']:.0%} of its training images right but "
            f"{last['val_accuracy']:.0%} of new ones. More images close such a gap best."
        )
        yield Advice(gap / 3, "Collect more images", reason, "learning")
    elif "epoch" in last and (train_error := 1 - last["train_accuracy"]) > 0.05:
        reason = (
            f"The model still gets {train_error:.0%} of its own training images wrong. "
            "Raise --epochs."
        )
        yield Advice(train_error / 3, "Train for longer", reason, "learning")


def _usage_advice(run: RunResults) -> Iterator[Advice]:
    answers = run.evidence.on_new_images()
    wrong, unsure = ~answers.is_right, answers.confidence < SURE
    if supports_thresholds(answers) and (wrong & unsure).any() and unsure.double().mean() < 0.5:
        reason = (
            f"Answers below {SURE:.0%} confidence are {unsure.double().mean():.0%} of the images "
            f"and {unsure[wrong].double().mean():.0%} of the mistakes. The others are "
            f"{1 - wrong[~unsure].double().mean():.1%} right."
        )
        weight = (wrong & unsure).double().mean().item() / 2
        yield Advice(weight, "Have a person look at the unsure answers", reason, "confidence")
    reason = (
        "The accuracy holds for images like the test set's. Another camera, day or place can lower "
        "it, and the evaluate command shows by how much."
    )
    yield Advice(0, "Try it on images from elsewhere", reason, "classes")
    reason = "A model can be right for a wrong reason, such as a background or a watermark."
    yield Advice(-1, "See what it looks at", reason, "saliency" if run.inspection else "mistakes")


def _images(count: int) -> str:
    """Format a count, as in `1 image` or `2,000 images`."""
    return f"{count:,} image{'s' * (count != 1)}"

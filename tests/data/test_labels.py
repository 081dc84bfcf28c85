"""Which labels are classes, and which of them are one class."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convnetlab as cnl
from convnetlab.data.readers.sources import ReadContext, read_source

RANDOM = np.random.default_rng(0)
SCENES = [["sea"], ["sunset"], ["sea", "sunset"], ["trees"], ["sea", "trees", "sunset"]] * 4
AGES = RANDOM.normal(45, 12, 300).round().astype(int)


def table(labels, heading="label"):
    with Path("labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file", heading), *enumerate(labels)])
    for row, image in enumerate(pixels(len(labels))):
        Image.fromarray(image).save(f"{row}.png")
    return "labels.csv"


def pixels(count):
    return np.random.default_rng(0).integers(0, 256, (count, 8, 8), np.uint8)


@pytest.mark.parametrize(
    "write", [*(s.join for s in (",", ", ", ";", "|", " ", "+")), str, json.dumps]
)
def test_lists_are_not_taken_for_classes(write):
    labels = [write(scene) for scene in SCENES]
    for source in (table(labels), (pixels(len(labels)), labels)):
        with pytest.raises(cnl.InputError, match="multi-label"):
            cnl.load_data(source)


@pytest.mark.parametrize(
    "labels", [SCENES, np.array(SCENES, object), [[1, 0, 1], [0, 1, 0]] * 10, [{1}, {1, 2}] * 10]
)
def test_arrays_of_several_labels_name_their_task(labels):
    with pytest.raises(cnl.InputError, match="multi-label"):
        cnl.load_data((pixels(20), labels))


@pytest.mark.parametrize(
    "labels",
    [
        RANDOM.uniform(0, 9, 60).round(3),
        np.repeat(np.arange(60) / 4, 3),
        [f"{x:.1f} kg".replace(".", ",") for x in RANDOM.uniform(1, 90, 40)],
        AGES,
        RANDOM.integers(10**4, 10**6, 60),
    ],
)
def test_measurements_are_not_taken_for_classes(labels):
    for source in (table(labels), (pixels(len(labels)), labels)):
        with pytest.raises(cnl.InputError, match="regression"):
            cnl.load_data(source)


def test_a_heading_can_tell_numbers_from_classes():
    labels = list(range(30)) * 3
    with pytest.raises(cnl.InputError, match="--column class='Age in years'"):
        cnl.load_data(table(labels, "Age in years"), columns={"label": "Age in years"})
    assert read_source(table(AGES, "class_id"), ReadContext()).examples


@pytest.mark.parametrize(
    "classes",
    [
        [
            "tench, Tinca tinca",
            "goldfish, Carassius auratus",
            "maillot",
            "maillot, tank suit",
            "a, b",
        ],
        ["cat, black", "cat, white", "dog, black", "dog, white"],
        ["Paris, France", "Lyon, France", "Rome"],
        ["apple", "apple pie", "hot dog", "dog", "red apple", "green apple"],
        ["apple", "apple rot", "apple scab", "pear", "pear rot", "pear scab"],
        ["A+", "A", "B+", "AB+", "T-shirt/top"],
        [1, 2, 3, 4, 5],
        [0.0, 0.333, 0.667, 1.0],
        range(200),
        range(1000, 1100),
    ],
)
def test_classes_stay_classes(classes):
    labels = [str(name) for name in classes] * 3
    for source in (table(labels), (pixels(len(labels)), labels)):
        assert {example.label for example in read_source(source, ReadContext()).examples} == set(
            labels
        )


def test_combinations_can_be_declared_classes(tiny):
    classes = ["cat", "cat,dog", "dog"]
    declared = {"images": pixels(30), "labels": [0, 1, 2] * 10, "classes": classes}
    assert cnl.load_data(declared).classes == tuple(classes)
    data = cnl.load_data(table(classes * 10), columns={"class": "label"})
    assert data.classes == tuple(classes)
    assert cnl.evaluate(cnl.fit(data, **tiny), "labels.csv")["count"] > 0


@pytest.mark.parametrize(
    "twin",
    ["a\u00a0b-c", "a  b-c", "a\u202fb-c", "a b\u2011c", "\ufeffa b-c\u200b", "a \u200db-\u00adc"],
)
def test_labels_that_look_alike_are_one_class(twin):
    labels = ["a b-c", twin, "d"] * 8
    for row, image in enumerate(pixels(len(labels))):
        Path("set", labels[row]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"set/{labels[row]}/x{row}.png")
    for source in (table(labels), "set", (pixels(len(labels)), labels)):
        assert cnl.load_data(source).classes == ("a b-c", "d")


def test_a_joiner_that_changes_a_word_is_kept():
    joined, parted = "\u0645\u06cc\u0631\u0648\u0645", "\u0645\u06cc\u200c\u0631\u0648\u0645"
    assert set(cnl.load_data((pixels(20), [joined, parted] * 10)).classes) == {joined, parted}


@pytest.mark.parametrize(
    ("stored", "folders"),
    [
        (["a\u00a0b", "c", "d"], ["a b", "c", "d"]),
        (["a\u00a0b", "c", "d"], ["a\u00a0b", "c", "d"]),
        (["a\u00a0b", "a b", "d"], ["a\u00a0b", "a b", "d"]),
    ],
)
def test_a_models_classes_may_hold_invisible_characters(stored_run, write_folders, stored, folders):
    model, root = cnl.load(stored_run), write_folders(Path("new"), seed=1)
    wanted = cnl.evaluate(model, root)["accuracy"]
    for old, new in zip(model.classes, folders, strict=True):
        shutil.move(root / old, root / new)
    model.task = type(model.task)(tuple(stored))
    assert cnl.evaluate(model, root)["accuracy"] == wanted > 0.8


def test_folders_named_by_measurements_are_refused(blobs, write_images):
    images = {f"{0.17 + n / 50:.2f}/a.png": image for n, image in enumerate(blobs(30))}
    with pytest.raises(cnl.InputError, match="measurements"):
        cnl.load_data(write_images("set", images))

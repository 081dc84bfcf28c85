"""What the page of a run shows."""

from collections import Counter
from math import sqrt
from typing import Any

from matplotlib.figure import Figure

from convnetlab.caveats import caveats, headline
from convnetlab.evidence import Answers, Inspection
from convnetlab.inspection import has_curve, saliency_method
from convnetlab.metrics import accuracy_of, confusions
from convnetlab.reports import data_page, figures, plates
from convnetlab.reports.advice import advise
from convnetlab.reports.pictures import compact_url, figure_url
from convnetlab.run import Results

_PAIRS = 10
_MOST_CELLS = 6000
_THRESHOLDS, _FEWEST_KEPT = (0, 0.5, 0.7, 0.9, 0.99), 30


def content(run: Results) -> dict[str, Any]:
    record, evidence = run.record, run.evidence
    confidence, predicted = evidence.test_probabilities.max(1)
    labels, right = evidence.test_labels, predicted == evidence.test_labels
    cells, sizes = confusions(predicted, labels), Counter(labels.tolist())
    pictures = [
        {
            "url": compact_url(picture),
            "name": record.data.split["test"][row],
            "truth": int(labels[row]),
            "answer": int(predicted[row]),
            "confidence": confidence[row].item(),
        }
        for row, picture in zip(evidence.pictured_rows.tolist(), evidence.pictures, strict=True)
    ]
    answers = evidence.answers()
    by_class = [
        row | {"place": place, "trained_on": record.data.train_class_counts[place]}
        for place, row in enumerate(run.metrics["by_class"])
    ]
    return {
        "record": record,
        "metrics": run.metrics,
        "headline": headline(run.metrics),
        "caveats": caveats(run.metrics, run.held_out),
        "model": run.model_name,
        "recipe": run.recipe_text(),
        "advice": advise(run),
        "plots": {name: figure_url(figure) for name, figure in figures.of_run(run).items()},
        "by_class": sorted(by_class, key=lambda row: row["recall"] if row["count"] else 2),
        "cells": {
            cell: (count, round(sqrt(count / sizes[cell[0]]), 2))  # the root lets rare ones show
            for cell, count in list(cells.items())[:_MOST_CELLS]
        },
        "counts": [[*cell, count] for cell, count in cells.items()],
        "pairs": [(*cell, count) for cell, count in cells.items() if cell[0] != cell[1]][:_PAIRS],
        "errors": int((~right).sum()),
        "pictures": sorted(pictures, key=_mistakes_first),
        "answers": answers,
        "thresholds": _thresholds(answers),
        "inspection": run.inspection and _inspection(run, run.inspection),
        **data_page.content(record.findings, evidence.finding_pictures),
    }


def robustness_curve(run: Results, found: Inspection) -> Figure:
    groups = run.evidence.test_groups[run.evidence.sample_rows[: found.standing.shape[1]]]
    return plates.robustness((found.levels / 255).tolist(), found.standing, groups)


def _thresholds(answers: Answers) -> list[dict[str, Any]]:
    """The accuracy above each confidence that enough images reach."""
    kept = {least: answers.confidence >= least for least in _THRESHOLDS}
    return [
        accuracy_of(answers.right[rows], answers.groups[rows]) | {"least": least}
        for least, rows in kept.items()
        if answers.support_thresholds() and rows.sum() >= _FEWEST_KEPT
    ]


def _mistakes_first(picture: dict[str, Any]) -> tuple[bool, float]:
    return picture["truth"] == picture["answer"], -picture["confidence"]


def _inspection(run: Results, found: Inspection) -> dict[str, Any]:
    classes, evidence = run.record.classes, run.evidence
    accuracies = found.standing.double().mean(1).tolist()
    content = {
        "full": bool(found.full),
        "method": saliency_method(run.record),
        "count": found.standing.shape[1],
        "accuracies": dict(zip(found.levels.tolist(), accuracies, strict=True)),
        "curve": has_curve(found) and figure_url(robustness_curve(run, found)),
        "maps": [
            {
                "image": compact_url(image),
                "overlay": compact_url(plates.overlay(image, saliency)),
                "truth": classes[evidence.test_labels[row]],
                "answer": classes[evidence.test_probabilities[row].argmax()],
            }
            for image, saliency, row in zip(
                found.explained, found.maps, found.explained_rows, strict=True
            )
        ],
        "example": None,
    }
    if len(found.original):
        before, after, chances = found.original[0], found.adversarial[0], found.probabilities[:, 0]
        difference, factor = plates.magnified_difference(before, after)
        content["example"] = {
            "pictures": {
                "original": compact_url(before),
                f"difference × {factor:.0f}": compact_url(difference),
                "result": compact_url(after),
            },
            "levels": int((after.int() - before).abs().max()),
            "bars": [(classes[k], *chances[:, k].tolist()) for k in plates.likeliest(chances)],
        }
    return content

"""The template variables of a run's page."""

from collections import Counter
from math import sqrt
from typing import Any

from matplotlib.figure import Figure

from convnetlab.reports import data_page, figures, image_plots
from convnetlab.reports.advice import advise
from convnetlab.reports.encoding import compact_url, figure_url
from convnetlab.runs.inspection import Inspection, saliency_method
from convnetlab.runs.run import RunResults
from convnetlab.tasks.caveats import caveats, headline
from convnetlab.tasks.metrics import accuracy_of, confusions
from convnetlab.tasks.predictions import Predictions, supports_thresholds

_MAX_PAIRS = 10
_MAX_CELLS = 6000
_THRESHOLDS, _MIN_KEPT = (0, 0.5, 0.7, 0.9, 0.99), 30


def basic_content(run: RunResults) -> dict[str, Any]:
    """Gather what the page of any task shows."""
    record, evidence = run.record, run.evidence
    return {
        "record": record,
        "metrics": run.metrics,
        "description": evidence.test.task.describe(run.metrics, run.held_out),
        "recipe": run.recipe_text(),
        "plots": {name: figure_url(figure) for name, figure in figures.of_run(run).items()},
        **data_page.content(record.findings, evidence.finding_thumbnails),
    }


def content(run: RunResults) -> dict[str, Any]:
    """Gather what the page of a single-label run shows."""
    record, evidence = run.record, run.evidence
    test = evidence.test
    confidence, predicted, labels, right = test.confidence, test.answers, test.labels, test.is_right
    cells, sizes = confusions(predicted, labels), Counter(labels.tolist())
    thumbnails = [
        {
            "url": compact_url(image),
            "name": record.data.split["test"][row],
            "truth": int(labels[row]),
            "answer": int(predicted[row]),
            "confidence": confidence[row].item(),
        }
        for row, image in zip(evidence.thumbnail_rows.tolist(), evidence.thumbnails, strict=True)
    ]
    answers = evidence.on_new_images()
    by_class = [
        row | {"place": position, "trained_on": record.data.train_class_counts[position]}
        for position, row in enumerate(run.metrics["by_class"])
    ]
    return (
        basic_content(run)
        | {
            "headline": headline(run.metrics),
            "caveats": caveats(run.metrics, run.held_out),
            "model": run.model_name,
            "advice": advise(run),
            "by_class": sorted(by_class, key=lambda row: row["recall"] if row["count"] else 2),
            "cells": {  # the square root lets rare ones show
                cell: (count, round(sqrt(count / sizes[cell[0]]), 2))
                for cell, count in list(cells.items())[:_MAX_CELLS]
            },
            "counts": [[*cell, count] for cell, count in cells.items()],
            "pairs": [(*cell, count) for cell, count in cells.items() if cell[0] != cell[1]][
                :_MAX_PAIRS
            ],
            "errors": int((~right).sum()),
            "pictures": sorted(thumbnails, key=_mistakes_first),
            "answers": answers,
            "from_test": int(evidence.is_fair_test.sum()),
            "thresholds": _thresholds(answers),
            "inspection": run.inspection and _inspection(run, run.inspection),
        }
    )


def robustness_curve(run: RunResults, inspection: Inspection) -> Figure:
    """Plot the run's stored accuracy against ε."""
    groups = run.evidence.test.groups[run.evidence.sample_rows[: inspection.robust_mask.shape[1]]]
    return image_plots.robustness(
        (inspection.levels / 255).tolist(), inspection.robust_mask, groups
    )


def _thresholds(answers: Predictions) -> list[dict[str, Any]]:
    """Compute the accuracy above each confidence threshold that enough images reach."""
    kept = {threshold: answers.confidence >= threshold for threshold in _THRESHOLDS}
    return [
        accuracy_of(answers.is_right[rows], answers.groups[rows]) | {"least": threshold}
        for threshold, rows in kept.items()
        if supports_thresholds(answers) and rows.sum() >= _MIN_KEPT
    ]


def _mistakes_first(thumbnail: dict[str, Any]) -> tuple[bool, float]:
    return thumbnail["truth"] == thumbnail["answer"], -thumbnail["confidence"]


def _inspection(run: RunResults, inspection: Inspection) -> dict[str, Any]:
    classes, evidence = run.record.classes, run.evidence
    accuracies = inspection.robust_mask.double().mean(1).tolist()
    content = {
        "full": bool(inspection.full),
        "method": saliency_method(run.record),
        "count": inspection.robust_mask.shape[1],
        "accuracies": dict(zip(inspection.levels.tolist(), accuracies, strict=True)),
        "curve": inspection.has_curve() and figure_url(robustness_curve(run, inspection)),
        "maps": [
            {
                "image": compact_url(image),
                "overlay": compact_url(image_plots.overlay(image, saliency)),
                "truth": classes[evidence.test.labels[row]],
                "answer": classes[evidence.test.answers[row]],
            }
            for image, saliency, row in zip(
                inspection.explained, inspection.maps, inspection.explained_rows, strict=True
            )
        ],
        "example": None,
    }
    if len(inspection.original):
        before, after = inspection.original[0], inspection.adversarial[0]
        probabilities = inspection.probabilities[:, 0]
        difference, factor = image_plots.magnified_difference(before, after)
        content["example"] = {
            "pictures": {
                "original": compact_url(before),
                f"difference × {factor:.0f}": compact_url(difference),
                "result": compact_url(after),
            },
            "levels": int((after.int() - before).abs().max()),
            "bars": [
                (classes[k], *probabilities[:, k].tolist())
                for k in image_plots.top_classes(probabilities)
            ],
        }
    return content

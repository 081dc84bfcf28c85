"""What the page of a run shows."""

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

_PAIRS = 10
_MOST_CELLS = 6000
_THRESHOLDS, _FEWEST_KEPT = (0, 0.5, 0.7, 0.9, 0.99), 30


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
    pictures = [
        {
            "url": compact_url(picture),
            "name": record.data.split["test"][row],
            "truth": int(labels[row]),
            "answer": int(predicted[row]),
            "confidence": confidence[row].item(),
        }
        for row, picture in zip(evidence.thumbnail_rows.tolist(), evidence.thumbnails, strict=True)
    ]
    answers = evidence.on_new_images()
    by_class = [
        row | {"place": place, "trained_on": record.data.train_class_counts[place]}
        for place, row in enumerate(run.metrics["by_class"])
    ]
    return (
        basic_content(run)
        | {
            "headline": headline(run.metrics),
            "caveats": caveats(run.metrics, run.held_out),
            "model": run.model_name,
            "advice": advise(run),
            "by_class": sorted(by_class, key=lambda row: row["recall"] if row["count"] else 2),
            "cells": {
                cell: (
                    count,
                    round(sqrt(count / sizes[cell[0]]), 2),
                )  # the root lets rare ones show
                for cell, count in list(cells.items())[:_MOST_CELLS]
            },
            "counts": [[*cell, count] for cell, count in cells.items()],
            "pairs": [(*cell, count) for cell, count in cells.items() if cell[0] != cell[1]][
                :_PAIRS
            ],
            "errors": int((~right).sum()),
            "pictures": sorted(pictures, key=_mistakes_first),
            "answers": answers,
            "from_test": int(evidence.is_fair_test.sum()),
            "thresholds": _thresholds(answers),
            "inspection": run.inspection and _inspection(run, run.inspection),
        }
    )


def robustness_curve(run: RunResults, found: Inspection) -> Figure:
    groups = run.evidence.test.groups[run.evidence.sample_rows[: found.robust_mask.shape[1]]]
    return image_plots.robustness((found.levels / 255).tolist(), found.robust_mask, groups)


def _thresholds(answers: Predictions) -> list[dict[str, Any]]:
    """The accuracy above each confidence that enough images reach."""
    kept = {least: answers.confidence >= least for least in _THRESHOLDS}
    return [
        accuracy_of(answers.is_right[rows], answers.groups[rows]) | {"least": least}
        for least, rows in kept.items()
        if supports_thresholds(answers) and rows.sum() >= _FEWEST_KEPT
    ]


def _mistakes_first(picture: dict[str, Any]) -> tuple[bool, float]:
    return picture["truth"] == picture["answer"], -picture["confidence"]


def _inspection(run: RunResults, found: Inspection) -> dict[str, Any]:
    classes, evidence = run.record.classes, run.evidence
    accuracies = found.robust_mask.double().mean(1).tolist()
    content = {
        "full": bool(found.full),
        "method": saliency_method(run.record),
        "count": found.robust_mask.shape[1],
        "accuracies": dict(zip(found.levels.tolist(), accuracies, strict=True)),
        "curve": found.has_curve() and figure_url(robustness_curve(run, found)),
        "maps": [
            {
                "image": compact_url(image),
                "overlay": compact_url(image_plots.overlay(image, saliency)),
                "truth": classes[evidence.test.labels[row]],
                "answer": classes[evidence.test.answers[row]],
            }
            for image, saliency, row in zip(
                found.explained, found.maps, found.explained_rows, strict=True
            )
        ],
        "example": None,
    }
    if len(found.original):
        before, after, chances = found.original[0], found.adversarial[0], found.probabilities[:, 0]
        difference, factor = image_plots.magnified_difference(before, after)
        content["example"] = {
            "pictures": {
                "original": compact_url(before),
                f"difference × {factor:.0f}": compact_url(difference),
                "result": compact_url(after),
            },
            "levels": int((after.int() - before).abs().max()),
            "bars": [(classes[k], *chances[:, k].tolist()) for k in image_plots.likeliest(chances)],
        }
    return content

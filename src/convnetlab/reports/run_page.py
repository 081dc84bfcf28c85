"""What the page of a run shows."""

from typing import Any

import torch
from torch import Tensor

from convnetlab.inspection import saliency_method
from convnetlab.metrics import confusion_matrix
from convnetlab.reports import figures, plates
from convnetlab.reports.pictures import figure_url, image_url
from convnetlab.run import Inspection, Results

_MISTAKES = 24
_PAIRS = 10
_CLASSES_IN_A_TABLE = 25


def content(run: Results) -> dict[str, Any]:
    record, evidence, recipe = run.record, run.evidence, run.recipe
    confidence, predicted = evidence.test_probabilities.max(1)
    matrix = confusion_matrix(predicted, evidence.test_labels, len(record.classes))
    curves = [figures.learning_curve(run.history, m) for m in ("accuracy", "loss") if run.history]
    mistakes = [
        {
            "url": image_url(picture),
            "name": record.data.split["test"][row],
            "truth": record.classes[evidence.test_labels[row]],
            "answer": record.classes[predicted[row]],
            "confidence": confidence[row].item(),
        }
        for row, picture in zip(
            evidence.pictured_rows.tolist()[:_MISTAKES], evidence.pictures, strict=False
        )
    ]
    by_members = run.metrics.get("by_members")
    shares = matrix / matrix.sum(1, keepdim=True).clamp_min(1)
    as_table = len(matrix) <= _CLASSES_IN_A_TABLE
    return {
        "record": record,
        "metrics": run.metrics,
        "model": run.model_name,
        "recipe": recipe.toml() if recipe else "",
        "curves": [figure_url(figure) for figure in curves],
        "members_curve": figure_url(figures.members_curve(by_members)) if by_members else "",
        "matrix": matrix.tolist() if as_table else None,
        "shades": _shades(shares).tolist() if as_table else None,
        "matrix_url": "" if as_table else image_url(_colours(shares)),
        "pairs": _commonest_confusions(matrix, record.classes),
        "errors": int(matrix.sum() - matrix.trace()),
        "mistakes": mistakes,
        "inspection": run.inspection and _inspection(run, run.inspection),
        "blocky": max(evidence.pictures.shape[2:]) <= 64,
    }


def _inspection(run: Results, found: Inspection) -> dict[str, Any]:
    classes, evidence = run.record.classes, run.evidence
    accuracies = found.standing.double().mean(1).tolist()
    content = {
        "full": bool(found.full),
        "method": saliency_method(run.record),
        "count": found.standing.shape[1],
        "accuracies": dict(zip(found.levels.tolist(), accuracies, strict=True)),
        "curve": figure_url(plates.robustness((found.levels / 255).tolist(), found.standing)),
        "maps": [
            {
                "image": image_url(image),
                "overlay": image_url(plates.overlay(image, saliency)),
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
                "original": image_url(before),
                f"difference × {factor:.0f}": image_url(difference),
                "result": image_url(after),
            },
            "levels": int((after.int() - before).abs().max()),
            "bars": [(classes[k], *chances[:, k].tolist()) for k in plates.likeliest(chances)],
        }
    return content


def _commonest_confusions(matrix: Tensor, classes: tuple[str, ...]) -> list[tuple[str, str, int]]:
    counts, places = matrix.clone().fill_diagonal_(0).flatten().sort(descending=True, stable=True)
    return [
        (classes[place // len(classes)], classes[place % len(classes)], count)
        for count, place in zip(counts[:_PAIRS].tolist(), places[:_PAIRS].tolist(), strict=True)
        if count
    ]


def _shades(shares: Tensor) -> Tensor:
    return shares.sqrt()  # so that rare mistakes show


def _colours(shares: Tensor) -> Tensor:
    right, wrong = (
        torch.tensor(list(bytes.fromhex(colour[1:]))).view(3, 1, 1) / 255
        for colour in (figures.BLUE, figures.ORANGE)
    )
    return 1 - _shades(shares) * (1 - torch.where(torch.eye(len(shares)).bool(), right, wrong))

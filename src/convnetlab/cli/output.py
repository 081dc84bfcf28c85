"""Results as text, for people and for programs."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from convnetlab.errors import InputError
from convnetlab.files import check_writable, csv_text, write_files

_PREDICTION_COLUMNS = ("path", "label", "confidence")


def show(result: Any, text: str, *, as_json: bool) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(
        json.dumps(result)
        if as_json
        else text.encode(encoding, "backslashreplace").decode(encoding)
    )


def scores_text(metrics: Mapping[str, Any]) -> str:
    low, high = metrics["interval"]
    lines = [
        f"Accuracy {metrics['accuracy']:.1%} on {metrics['count']:,} test images "
        f"(95% interval {low:.1%} to {high:.1%})",
        f"Balanced accuracy {metrics['balanced_accuracy']:.1%}; "
        f"always naming the commonest class gives {metrics['majority_baseline']:.1%}",
    ]
    leaks = metrics["leaks"]
    if leaks["count"] and leaks["accuracy_without"] is None:
        lines.append("The model has seen all of these images, so this says nothing of new ones")
    elif leaks["count"]:
        lines.append(
            f"The model has seen copies of {leaks['count']:,} of them; "
            f"without those the accuracy is {leaks['accuracy_without']:.1%}"
        )
    return "\n".join(lines)


def predictions_text(predictions: Sequence[Mapping[str, Any]]) -> str:
    width = max(len(row["label"]) for row in predictions)
    return "\n".join(
        f"{p['label']:{width}}  {p['confidence']:6.1%}  {p['path']}" for p in predictions
    )


def check_predictions_file(path: Path) -> None:
    """Only earlier predictions may be replaced: the same name could be a table of labels."""
    check_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file, such as predictions.csv.")
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(100).strip() != ",".join(_PREDICTION_COLUMNS):
                raise InputError(
                    f"{path} holds something other than predictions. Give a new --out."
                )


def write_predictions(path: Path, predictions: Sequence[Mapping[str, Any]]) -> None:
    write_files({path: csv_text(_PREDICTION_COLUMNS, predictions)})

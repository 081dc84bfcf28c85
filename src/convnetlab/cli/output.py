"""Results as text, for people and for programs."""

import json
import sys
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from convnetlab.utils.errors import some


def show(result: Any, text: str, *, as_json: bool) -> None:
    """Print the result as JSON, or else the text."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(
        json.dumps(result)
        if as_json
        else text.encode(encoding, "backslashreplace").decode(encoding)
    )


def scores_text(metrics: dict[str, Any], held_out: dict[str, Any] | None = None) -> str:
    """Format a test's metrics, as its task describes them."""
    from convnetlab.tasks import TASKS

    task = TASKS[metrics["task"]](tuple(metrics["classes"]))
    return "\n".join(task.describe(metrics, held_out))


def predictions_text(predictions: Sequence[Mapping[str, Any]]) -> str:
    """Format a line for each prediction: label, confidence and path."""
    width = max(len(row["label"]) for row in predictions)
    return "\n".join(
        f"{p['label']:{width}}  {p['confidence']:6.1%}  {p['path']}" for p in predictions
    )


def audit_text(counts: str, found: Mapping[str, Any]) -> str:
    """Format the counts of a data check, and the first few cases of each kind."""
    cases = {
        "Left out": [f"{path}: {reason}" for path, reason in found["skipped"].items()],
        "Copies": [some(paths, 3) for paths in found["duplicates"]],
        "Likeliest wrong labels": [
            f"{row['path']}: {row['label']}, but looks like {row['suggested']} "
            f"({row['chance_wrong']:.0%} that the label is wrong)"
            for row in found["suspect_labels"]
            if row["split"] != "test"
        ],
        "Test images to label afresh, without a model's opinion": sorted(
            [row["path"] for row in found["suspect_labels"] if row["split"] == "test"][:5]
        ),
        **{f"{kind.capitalize()} pictures": paths for kind, paths in found["odd_pictures"].items()},
        "Shortcuts": [f"{row['label']}, by its {row['cue']} alone" for row in found["shortcuts"]],
        "Few images": [f"{name}: {count}" for name, count in found["small_classes"].items()],
    }
    lists = (f"\n{title}:\n  " + "\n  ".join(rows[:5]) for title, rows in cases.items() if rows)
    return "\n".join([counts, *lists])


def attack_text(result: Mapping[str, Any], how: str, target: str | None) -> str:
    """Format an attack's summary. `how` names the attack."""
    if result["count"] == 1:
        return f"{how} {'fooled' if result['success_rate'] else 'did not fool'} the model"
    low, high = result["interval"]
    aimed = f"\n{result['success_rate']:.1%} are now taken for '{target}'" if target else ""
    return (
        f"Accuracy on {result['count']:,} images: {result['clean_accuracy']:.1%} clean, and "
        f"{result['robust_accuracy']:.1%} under {how} (95% interval {low:.1%} to {high:.1%})\n"
        f"That is an upper bound: a stronger attack may leave less{aimed}"
    )


def check_text(check: Mapping[str, Any]) -> str:
    """Format the sanity checks of saliency maps."""

    def means(name: str) -> str:
        return f"{fmean(check[name]):.2f}, against {fmean(check[f'random_{name}']):.2f} at random"

    return (
        f"Mean probability during deletion (lower is better): {means('deletion')}\n"
        f"During insertion (higher is better): {means('insertion')}\n"
        "Rank correlation with the maps of a net with random weights (lower is better): "
        f"{check['similarity_when_randomised']:.2f}"
    )

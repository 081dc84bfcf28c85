"""The headline accuracy and its caveats, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

Scores = Mapping[str, Any]

FEW = 10
"""With fewer independent test images or groups, an interval is itself rough."""


def headline(metrics: Scores) -> Scores:
    """Select the metrics to expect on new images: those of the test set without any leaks."""
    return metrics.get("without_leaks") or metrics


def caveats(metrics: Scores, held_out: Scores | None) -> list[str]:
    """Write sentences on leaks, groups and small test sets, and on what validation gave."""
    first, left_out, sentences = headline(metrics), metrics.get("left_out", 0), []
    count, groups = first["count"], first.get("groups", first["count"])
    if left_out:
        sentences.append(f"{left_out:,} more are left out, since the source run had seen them.")
    leaks = metrics["leaks"]["count"] - left_out
    if leaks == metrics["count"]:
        sentences.append(
            "The model has seen all of these images, or copies or others of their groups, "
            "so this says nothing of new ones."
        )
    elif leaks:
        sentences.append(
            f"The model has seen copies of {leaks:,} more, or others of their groups. "
            f"With those, the accuracy on all {metrics['count']:,} is {metrics['accuracy']:.1%}."
        )
    if groups < min(count, FEW):
        sentences.append(
            f"They come in only {groups} group{'s' * (groups > 1)}, too few to know the accuracy "
            "well. More groups would narrow the interval, and more images of these would not."
        )
    elif groups < 0.95 * count:
        sentences.append(f"They come in {groups:,} groups, and the interval counts those.")
    elif count < FEW:
        sentences.append("So few images can show that a model is poor, but not that it is good.")
    if held_out:
        (low, high), differs = held_out["interval"], abs(held_out["accuracy"] - first["accuracy"])
        sentences.append(
            f"Validation on {held_out['count']:,} other images gave {held_out['accuracy']:.1%} "
            f"({low:.1%} to {high:.1%})."
        )
        if differs > max(0.05, (high - low) / 2):
            sentences[-1] += (
                " The test set is the smaller sample, and may be that far off by luck."
                if held_out["groups"] > groups
                else " The test images may be of another kind, or the gap may be luck."
            )
    return sentences

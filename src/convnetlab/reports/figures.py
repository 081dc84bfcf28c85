"""Matplotlib figures. They hold no user's text: names stay in the page, where they are escaped."""

import io
import warnings
from collections.abc import Mapping, Sequence
from math import nan

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from convnetlab.runs.run import RunResults
from convnetlab.studies.results import Sweep
from convnetlab.tasks.calibration import by_threshold, confidence_bins
from convnetlab.tasks.predictions import Predictions, supports_thresholds
from convnetlab.utils.stats import accuracy_interval

Rows = Sequence[Mapping[str, float]]

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a929c"  # safe for colour-blind readers
COLOURS = BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"  # Okabe and Ito's

_SPLITS = {"train": ("training", GREY), "val": ("held out", BLUE)}
_PROGRESS = {"epoch": "epochs", "step": "steps", "images": "training images"}


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return figure_png(self, dpi=96)


def figure_png(figure: Figure, dpi: int = 120) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name in a script that the font lacks
        figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def of_run(run: RunResults) -> dict[str, Figure]:
    answers, by_members = run.evidence.on_new_images(), run.metrics.get("by_members")
    return {
        **{name: learning_curve(run.history, name) for name in ("accuracy", "loss") if run.history},
        **({"members": members_curve(by_members)} if by_members else {}),
        "reliability": reliability_diagram(answers),
        **({"thresholds": threshold_curve(answers)} if supports_thresholds(answers) else {}),
    }


def reliability_diagram(answers: Predictions) -> Figure:
    figure, axes = new_figure(4.4, 2.9, "Accuracy against confidence")
    bins = confidence_bins(answers.confidence)
    x, y = (
        [c[rows].double().mean().item() for rows in bins]
        for c in (answers.confidence, answers.is_right)
    )
    bounds = (accuracy_interval(answers.is_right[rows], answers.groups[rows]) for rows in bins)
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    axes.vlines(x, *zip(*bounds, strict=True), color=BLUE, alpha=0.35, linewidth=3)
    axes.plot(x, y, "o", color=BLUE, markersize=5)
    axes.set(xlabel="confidence", xlim=(0, 1.02), ylim=(0, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def threshold_curve(answers: Predictions) -> Figure:
    figure, axes = new_figure(4.4, 2.9, "Accuracy of the surest answers")
    _, shares, accuracies = by_threshold(answers.confidence, answers.is_right)
    axes.plot([0, *shares.tolist()], [accuracies[0], *accuracies.tolist()], color=BLUE)
    axes.set(xlabel="share of the images kept", xlim=(0, 1))
    axes.set_ylim(min(0.99, accuracies[shares >= 0.05].min().item()) - 0.005, 1.002)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def learning_curve(history: Rows, measure: str) -> Figure:
    """`measure` is `accuracy` or `loss`."""
    figure, axes = new_figure(4.4, 2.9, measure.capitalize())
    _draw_curves(axes, history, "epoch", measure)
    axes.legend(frameon=False)
    return figure


def small_curve(history: Rows, limits: tuple[float, float]) -> Figure:
    """Training and validation accuracy with the gap shaded, on a scale shared with other runs."""
    figure, axes = new_figure(2.9, 1.9)
    x = _draw_curves(axes, history, "step", "accuracy")
    if "val_accuracy" in history[0]:
        train, val = ([row[f"{split}_accuracy"] for row in history] for split in _SPLITS)
        axes.fill_between(x, train, val, color=ORANGE, alpha=0.15, linewidth=0)
    axes.set_ylim(*limits)
    return figure


def members_curve(curve: Rows) -> Figure:
    figure, axes = new_figure(4.4, 2.9)
    members, mean, low, high = (
        [row[key] for row in curve] for key in ("members", "accuracy", "low", "high")
    )
    axes.fill_between(members, low, high, color=BLUE, alpha=0.15, linewidth=0, label="range")
    axes.plot(members, mean, "o-", color=BLUE, markersize=4, label="mean over subsets")
    axes.set(xlabel="members", ylabel="test accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="lower right")
    return figure


def strength_curve(sweep: Sweep) -> Figure:
    """Plot validation accuracy against a setting's strength, and ring the one that was chosen."""
    figure, axes = new_figure(2.9, 1.9)
    accuracies = [nan if accuracy is None else accuracy for accuracy in sweep.accuracies]
    chosen = sweep.strengths.index(sweep.chosen)
    axes.plot(accuracies, "o-", color=BLUE, markersize=4)
    axes.plot(chosen, accuracies[chosen], "o", color=ORANGE, markersize=10, fillstyle="none")
    axes.set_xticks(
        range(len(accuracies)), [str(s)[:10] for s in sweep.strengths], parse_math=False
    )
    axes.set_xlabel(sweep.setting, fontsize=9)
    axes.margins(0.15, 0.3)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def new_figure(width: float, height: float, title: str = "") -> tuple[Figure, Axes]:
    figure = Plot((width, height))
    left, bottom, top = 0.65 / width, 0.45 / height, 0.1 * (height > 2) + 0.03
    axes = figure.add_axes((left, bottom, 0.96 - left, 1 - bottom - top))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e9ed")
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    return figure, axes


def _draw_curves(axes: Axes, history: Rows, along: str, measure: str) -> list[float]:
    along = along if along in history[0] else "images"
    x = [row[along] for row in history]
    for split, (label, colour) in _SPLITS.items():
        if (key := f"{split}_{measure}") in history[0]:
            axes.plot(
                x, [row[key] for row in history], "o-", color=colour, label=label, markersize=3
            )
    axes.set_xlabel(_PROGRESS[along], fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return x

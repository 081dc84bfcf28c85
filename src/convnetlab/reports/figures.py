"""Matplotlib figures. They hold no user's text: names stay in the page, where they are escaped."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

Rows = Sequence[Mapping[str, float]]

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a929c"  # safe for colour-blind readers

_SPLITS = {"train": ("training", GREY), "val": ("validation", BLUE)}
_PROGRESS = {"epoch": "epochs", "step": "steps", "images": "training images"}


def learning_curve(history: Rows, measure: str) -> Figure:
    """`measure` is `accuracy` or `loss`."""
    figure, axes = new_figure(4.4, 2.9)
    _draw_curves(axes, history, "epoch", measure)
    axes.set_title(measure.capitalize(), loc="left", fontsize=10, fontweight="bold")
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


def new_figure(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    left, bottom, top = 0.65 / width, 0.45 / height, 0.1 * (height > 2) + 0.03
    axes = figure.add_axes((left, bottom, 0.96 - left, 1 - bottom - top))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e9ed")
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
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

"""Pictures of saliency maps and of attacks."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from convnetlab.reports.figures import BLUE, GREY, ORANGE, Plot, new_figure
from convnetlab.utils.pixels import as_float, with_channels
from convnetlab.utils.stats import accuracy_interval

_BARS = 5


def overlay(image: Tensor, saliency: Tensor) -> Tensor:
    """Blend a heat map of the absolute saliency over the image (C, H, W) in dim grey."""
    size = saliency.float().abs()
    # The 99th percentile, so that spikes do not dim the rest.
    top = size.flatten().kthvalue(max(1, round(0.99 * size.numel()))).values
    heat = (size / (top if top > 0 else size.max().clamp_min(1e-30))).clamp(max=1)
    colours = torch.from_numpy(colormaps["inferno"](heat.numpy())[..., :3]).float().permute(2, 0, 1)
    return 0.4 * with_channels(as_float(image)[None], 1)[0] + 0.6 * colours


def magnified_difference(before: Tensor, after: Tensor) -> tuple[Tensor, float]:
    """Return the change, magnified around mid-grey, and the factor of magnification."""
    change = as_float(after) - as_float(before)
    factor = 0.5 / max(change.abs().max().item(), 1 / 255)
    return (0.5 + factor * change).clamp(0, 1), factor


def top_classes(probabilities: Tensor) -> list[int]:
    """Pick the likeliest classes, from the probabilities before and after, (2, classes)."""
    return probabilities.amax(0).argsort(descending=True, stable=True)[:_BARS].tolist()


def before_and_after(
    before: Tensor, after: Tensor, probabilities: Tensor, classes: Sequence[str]
) -> Figure:
    """Plot original, magnified difference and result, with the probabilities before and after."""
    figure = Plot((11, 2.9), layout="constrained")
    *frames, bars = figure.subplots(1, 4, width_ratios=(1, 1, 1, 1.2))
    difference, factor = magnified_difference(before, after)
    titles = "original", f"difference × {factor:.3g}", "result"
    for axes, image, title in zip(frames, (before, difference, after), titles, strict=True):
        _show(axes, image, title)
    shown = top_classes(probabilities)
    positions = np.arange(len(shown))
    for offset, values, name, colour in zip(
        (-0.2, 0.2), probabilities, ("before", "after"), (BLUE, ORANGE), strict=True
    ):
        bars.barh(positions + offset, values[shown].tolist(), 0.4, color=colour, label=name)
    bars.set_yticks(positions, [classes[position][:24] for position in shown], parse_math=False)
    bars.set(xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6))
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.spines[["top", "right"]].set_visible(False)
    bars.legend(frameon=False, loc="lower right")
    return figure


def robustness(
    epsilons: Sequence[float], robust_mask: Tensor, groups: Tensor, norm: str = "linf"
) -> Figure:
    """Plot accuracy against ε with its 95% interval, from a robust mask (epsilons, N)."""
    figure, axes = new_figure(4.4, 2.9, f"Accuracy on {robust_mask.shape[1]:,} images under attack")
    counts, total = robust_mask.sum(1).tolist(), robust_mask.shape[1]
    x = [255 * eps for eps in epsilons] if norm == "linf" else epsilons
    low, high = zip(*(accuracy_interval(right.cpu(), groups) for right in robust_mask), strict=True)
    axes.fill_between(x, low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(x, [count / total for count in counts], "o-", color=BLUE, markersize=4)
    axes.set(
        xlabel="ε, in levels of 255" if norm == "linf" else "ε, as an L2 length", ylim=(0, 1.02)
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def map_check(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Plot a map's deletion and insertion curves beside those of a random map."""
    figure = Plot((8, 2.9), layout="constrained")
    for axes, name in zip(
        figure.subplots(1, 2, sharey=True), ("deletion", "insertion"), strict=True
    ):
        shares = np.linspace(0, 1, len(curves[name]))
        axes.plot(shares, curves[name], color=BLUE, label="this map")
        axes.plot(shares, curves[f"random_{name}"], color=GREY, label="a random map")
        axes.set(title=name, xlabel="share of the pixels", ylabel="probability", ylim=(0, 1.02))
        axes.legend(frameon=False)
    return figure


def contact_sheet(
    images: Sequence[Tensor], titles: Sequence[str], columns: int = 8, side: float = 1.35
) -> Figure:
    """Plot the images in a grid, each with its title."""
    columns = max(1, min(columns, len(images)))
    rows = max(1, -(-len(images) // columns))
    figure = Plot((side * columns, 1.2 * side * rows), layout="constrained")
    for position, (image, title) in enumerate(zip(images, titles, strict=True), 1):
        _show(figure.add_subplot(rows, columns, position), image, title, size=8)
    return figure


def _show(axes: Axes, image: Tensor, title: str, size: int = 10) -> None:
    axes.imshow(
        as_float(image).cpu().expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest"
    )
    axes.set_title(title, fontsize=size, parse_math=False)
    axes.axis("off")

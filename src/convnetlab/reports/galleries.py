"""The picture files that `explain`, `attack` and `fool` write, by name."""

from collections.abc import Sequence
from pathlib import PurePath

import torch
from matplotlib.figure import Figure
from torch import Tensor

from convnetlab.attacks.fooling import Fooling
from convnetlab.attacks.runner import Attack
from convnetlab.data.image_set import ImageSet
from convnetlab.reports import image_plots
from convnetlab.reports.encoding import enlarged, png
from convnetlab.reports.figures import figure_png
from convnetlab.utils.files import shortened

_EXAMPLES = 8


def saliency_files(
    names: Sequence[str], images: Tensor, maps: Tensor, method: str
) -> dict[str, bytes]:
    """Render each image with its saliency overlay, as PNG files by name."""
    return {
        f"{stem}-{method}.png": png(enlarged(image_plots.overlay(image, saliency)))
        for stem, image, saliency in zip(_unique_stems(names), images, maps, strict=True)
    }


def attack_files(images: ImageSet, result: Attack) -> dict[str, bytes]:
    """Render the first few images whose answer the attack changed or, if none, one attempt."""
    rows, files = fooled_rows(result)[:_EXAMPLES], {}
    for row, stem in zip(rows, _unique_stems([images.names[row] for row in rows]), strict=True):
        figure = attack_figure(result, row)
        files[f"{stem}-adversarial.png"] = png(result.images[row])
        files[f"{stem}-figure.png"] = figure_png(figure)
    return files


def fooled_rows(result: Attack) -> list[int]:
    """List the rows whose answer a successful attack changed or, if there are none, row 0."""
    task = result.task
    before, after = task.answer(result.clean_logits), task.answer(result.logits)
    changed = result.success & ~task.is_right(after, before)
    return changed.nonzero()[:, 0].tolist() or [0]


def attack_figure(result: Attack, row: int) -> Figure:
    logits = torch.stack([result.clean_logits[row], result.logits[row]])
    probabilities = result.task.activate(logits)
    return image_plots.before_and_after(
        result.originals[row], result.images[row], probabilities, result.classes
    )


def fooling_figure(result: Fooling) -> Figure:
    probabilities = result.task.activate(torch.stack([result.start_logits, result.logits]))
    return image_plots.before_and_after(result.start, result.image, probabilities, result.classes)


def fooling_files(result: Fooling) -> tuple[bytes, bytes]:
    """Render the fooling image and its figure as PNG files."""
    return png(result.image), figure_png(fooling_figure(result))


def _unique_stems(names: Sequence[str]) -> list[str]:
    """Return the stems of the file names, all numbered if two are the same."""
    stems = [shortened(PurePath(name).stem) for name in names]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return stems if distinct else [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]

"""The picture files that `explain`, `attack` and `fool` write, by name."""

from collections.abc import Sequence
from pathlib import PurePath

import torch
from torch import Tensor

from convnetlab.attacks.campaign import Attack
from convnetlab.attacks.fooling import Fooling
from convnetlab.data.imageset import ImageSet
from convnetlab.reports import plates
from convnetlab.reports.pictures import enlarged, png

_EXAMPLES = 8


def of_maps(names: Sequence[str], images: Tensor, maps: Tensor, method: str) -> dict[str, bytes]:
    return {
        f"{stem}-{method}.png": png(enlarged(plates.overlay(image, saliency)))
        for stem, image, saliency in zip(_stems(names), images, maps, strict=True)
    }


def of_attack(images: ImageSet, result: Attack) -> dict[str, bytes]:
    """The first few images whose answer the attack changed or, if it changed none, one attempt."""
    changed = result.success & (result.logits.argmax(1) != result.clean_logits.argmax(1))
    rows, files = changed.nonzero()[:_EXAMPLES, 0].tolist() or [0], {}
    for row, stem in zip(rows, _stems([images.names[row] for row in rows]), strict=True):
        chances = torch.stack([result.clean_logits[row], result.logits[row]]).softmax(1)
        figure = plates.before_and_after(
            images.images[row], result.images[row], chances, images.classes
        )
        files[f"{stem}-adversarial.png"] = png(result.images[row])
        files[f"{stem}-figure.png"] = plates.figure_png(figure)
    return files


def of_fooling(result: Fooling, classes: Sequence[str]) -> tuple[bytes, bytes]:
    """The image, and its figure."""
    chances = torch.stack([result.start_logits, result.logits]).softmax(1)
    figure = plates.before_and_after(result.start, result.image, chances, classes)
    return png(result.image), plates.figure_png(figure)


def _stems(names: Sequence[str]) -> list[str]:
    """If two files share a name, all are numbered."""
    stems = [PurePath(name).stem for name in names]
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return stems if distinct else [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]

"""Which test images a report pictures, and at what size."""

from collections.abc import Iterable
from math import sqrt

import torch
from torch import Tensor

from convnetlab.data.image_format import ImageFormat
from convnetlab.data.splitting import ranks_by
from convnetlab.tasks.predictions import Predictions
from convnetlab.utils.pixels import resize

_MOST, _RIGHT_A_CLASS = 1000, 6
_LARGEST_SIDE, _PIXELS_IN_ALL = 112, 2**22


def choose_thumbnail_rows(test: Predictions) -> Tensor:
    """Pick one from each cell of the confusion matrix, then a second, and so on: surest first."""
    truths, answers = test.task.strata(test.labels), test.task.strata(test.answers)
    cells = (truths * len(test.task.classes) + answers).unique(return_inverse=True)[1]
    order = test.confidence.argsort(descending=True, stable=True)
    ranks, is_right = ranks_by(order, cells), test.is_right
    order = order[(2 * ranks + is_right * (2 * ranks + 1))[order].argsort(stable=True)]
    return order[~(is_right & (ranks >= _RIGHT_A_CLASS))[order]][:_MOST]


def make_thumbnails(parts: Iterable[Tensor], image_format: ImageFormat, count: int = 1) -> Tensor:
    """Shrink batches of images. The more there are of them, by `count`, the smaller they get."""
    side = min(_LARGEST_SIDE, sqrt(_PIXELS_IN_ALL / max(1, count)))
    shrink = min(1, side / max(image_format.size))
    height, width = (max(1, round(length * shrink)) for length in image_format.size)
    none = torch.empty(0, image_format.channels, height, width, dtype=torch.uint8)
    return torch.cat([none, *(resize(part, (height, width)) for part in parts if len(part))])

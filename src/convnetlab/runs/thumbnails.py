"""Thumbnails of test images for the report: their choice and size."""

from collections.abc import Iterable
from math import sqrt

import torch
from torch import Tensor

from convnetlab.data.image_format import ImageFormat
from convnetlab.data.splitting import ranks_by
from convnetlab.tasks.predictions import Predictions
from convnetlab.utils.pixels import resize

_MOST_THUMBNAILS, _CORRECT_PER_CLASS = 1000, 6
_LARGEST_SIDE, _TOTAL_PIXELS = 112, 2**22


def choose_thumbnail_rows(test: Predictions) -> Tensor:
    """Pick one row per cell of the confusion matrix, then a second, and so on: surest first."""
    truths, answers = test.task.strata(test.labels), test.task.strata(test.answers)
    cells = (truths * len(test.task.classes) + answers).unique(return_inverse=True)[1]
    order = test.confidence.argsort(descending=True, stable=True)
    ranks, is_right = ranks_by(order, cells), test.is_right
    order = order[(2 * ranks + is_right * (2 * ranks + 1))[order].argsort(stable=True)]
    return order[~(is_right & (ranks >= _CORRECT_PER_CLASS))[order]][:_MOST_THUMBNAILS]


def make_thumbnails(parts: Iterable[Tensor], image_format: ImageFormat, count: int = 1) -> Tensor:
    """Shrink batches of images to thumbnails, which are the smaller the larger `count` is."""
    side = min(_LARGEST_SIDE, sqrt(_TOTAL_PIXELS / max(1, count)))
    shrink = min(1, side / max(image_format.size))
    height, width = (max(1, round(length * shrink)) for length in image_format.size)
    empty = torch.empty(0, image_format.channels, height, width, dtype=torch.uint8)
    return torch.cat([empty, *(resize(part, (height, width)) for part in parts if len(part))])

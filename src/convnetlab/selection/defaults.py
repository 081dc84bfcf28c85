"""Settings that follow from the amount, size and balance of the data."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

from convnetlab.data.image_set import Splits
from convnetlab.models.nets.fastnet import FastNet
from convnetlab.training.recipe import Recipe, merge
from convnetlab.utils.settings import Table

_PHOTO_SIDE = 48
_BATCH_SIZES = (4000, 256), (2000, 128), (300, 64), (0, 32)  # from so many images on
_FEW_IMAGES = 300
_UNEVEN = 1.5  # the largest class over the smallest


def is_photo_sized(data: Splits) -> bool:
    return data.format.side >= _PHOTO_SIDE


def suit_to_data(given: Mapping[str, Any], data: Splits) -> Recipe:
    """Lay the given settings over those that suit the data."""
    recipe = Recipe(**given)
    suited: Table = {"balance": usual_balance(data)}
    if not recipe.training and not given.keys() & {"train_fraction", "per_class"}:
        suited["use_val"] = True
    if isinstance(recipe.net, FastNet):
        suited |= fastnet_for(recipe, data)
        if given.keys() & {"kernels", "filters"}:  # the first layer is the user's own affair
            suited = {k: v for k, v in suited.items() if k not in {"kernels", "patterns"}}
    return Recipe(**merge(suited, given))


def usual_balance(data: Splits) -> float:
    counts = data.train.class_counts()
    return 0.5 if counts.max() > _UNEVEN * counts.min() else 0


def fastnet_for(recipe: Recipe, data: Splits) -> Table:
    """More images get a wider net and fewer epochs; larger images get one more block."""
    count = len(recipe.data.subset(data.train, seed=0))
    side = recipe.data.size or min(recipe.net.natural_size(data.format.size))
    large = count >= 20_000
    widths = [32, 128, 128] if large else [32, 96, 128] if count >= 2000 else [32, 64, 96]
    suited = {
        "widths": [16 if side > 64 else 32, *widths] if side >= _PHOTO_SIDE else widths,
        "epochs": min(50, max(6, round(4.6 * sqrt(48_000 / count)))),
        "batch_size": next(size for least, size in _BATCH_SIZES if count >= least),
        "hold": 0.25,
        "translate": 1 if large else min(2, side // 12),
        "scales": [0.56, 0.69, 0.81, 1, 1] if large and side >= 28 else [1],
    }
    if large:
        suited |= {"kernels": [3, 3], "patterns": 16, "round_up": True}
    if count < _FEW_IMAGES and side < _PHOTO_SIDE:
        suited |= {"resized_crop": 0.3, "rotate": 10, "contrast": 0.3}
    return suited

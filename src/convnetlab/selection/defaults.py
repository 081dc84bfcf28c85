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
_FEW_IMAGES, _FEW_A_CLASS = 300, 50
_IMBALANCE_RATIO = 1.5  # the largest class over the smallest


def is_photo_sized(data: Splits) -> bool:
    """Say whether the images are large enough to be treated as photos."""
    return data.format.side >= _PHOTO_SIDE


def recipe_for_data(given: Mapping[str, Any], data: Splits) -> Recipe:
    """Build a recipe from the given settings, with defaults that suit the data for the rest."""
    recipe = Recipe(**given)
    defaults: Table = {"balance": default_balance(data)}
    if not recipe.training and not given.keys() & {"train_fraction", "per_class"}:
        defaults["use_val"] = True
    if isinstance(recipe.net, FastNet):
        defaults |= fastnet_for(recipe, data)
        if given.keys() & {"kernels", "filters"}:  # the user has chosen the first layer
            defaults = {k: v for k, v in defaults.items() if k not in {"kernels", "patterns"}}
    return Recipe(**merge(defaults, given))


def default_balance(data: Splits) -> float:
    """Choose the `balance` setting: 0.5 if the class sizes are uneven, or else 0."""
    counts = data.train.class_counts()
    return 0.5 if counts.max() > _IMBALANCE_RATIO * counts.min() else 0


def fastnet_for(recipe: Recipe, data: Splits) -> Table:
    """Choose fastnet's settings for the data.

    More images get a wider net and fewer epochs; larger images get one more block. Few images get
    more augmentation.
    """
    count = len(recipe.data.subset(data.train, seed=0))
    side = recipe.data.size or min(recipe.net.natural_size(data.format.size))
    large = count >= 20_000
    widths = [32, 128, 128] if large else [32, 96, 128] if count >= 2000 else [32, 64, 96]
    defaults = {
        "widths": [16 if side > 64 else 32, *widths] if side >= _PHOTO_SIDE else widths,
        "epochs": min(50, max(6, round(4.6 * sqrt(48_000 / count)))),
        "batch_size": next(size for least, size in _BATCH_SIZES if count >= least),
        "hold": 0.25,
        "translate": 1 if large else min(2, side // 12),
        "scales": [0.56, 0.69, 0.81, 1, 1] if large and side >= 28 else [1],
    }
    if large:
        defaults |= {"kernels": [3, 3], "patterns": 16, "round_up": True}
    has_few_a_class = count < _FEW_A_CLASS * len(data.classes) and count < 2000 and side >= 20
    if count < _FEW_IMAGES or has_few_a_class:
        defaults |= {"resized_crop": 0.3, "rotate": 10, "contrast": 0.3}
    return defaults

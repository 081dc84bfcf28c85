"""Choosing the settings that the user left open, from the data alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import torch

from convnetlab import progress
from convnetlab.data.imageset import Splits
from convnetlab.device import Hardware
from convnetlab.errors import InputError
from convnetlab.learn import learn
from convnetlab.recipe import Recipe, Table, merge
from convnetlab.stats import wilson_interval

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"

_PHOTO_SIDE = 48  # pretrained features need about this many pixels a side to see anything
_PILOT = {"widths": [16, 32, 48], "size": 17, "steps": 100, "batch_size": 128, "translate": 1}
_BATCH_SIZES = (20_000, 192), (4000, 256), (1000, 128), (0, 64)  # from so many images on


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    reasons: tuple[str, ...] = ()


def check_settings(given: Mapping[str, Any]) -> None:
    """Before the data is read, refuse settings that suit no model that could be chosen."""
    models = ["fastnet", BACKBONE] if given.get("model", "auto") == "auto" else [given["model"]]
    errors = []
    for model in models:
        try:
            Recipe(**{**given, "model": model})
        except InputError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise min(errors, key=lambda error: "does not apply" in str(error))


def choose(given: Mapping[str, Any], data: Splits, seed: int, hardware: Hardware) -> Choice:
    given, reasons = dict(given), []
    if given.get("model", "auto") == "auto":
        height, width = data.format.size
        if sqrt(height * width) >= _PHOTO_SIDE:
            given["model"], why = BACKBONE, "large enough for pretrained features"
        else:
            given["model"], why = "fastnet", "small enough to learn from scratch"
        reasons.append(f"Images of {height}×{width} pixels are {why}.")
    recipe = Recipe(**given)
    if recipe.model != "fastnet":
        return Choice(recipe, tuple(reasons))
    suited = _suit_fastnet(recipe, data)
    if "flip" not in given:
        suited["flip"], why = _try_mirroring(data, seed, hardware)
        reasons.append(why)
    return Choice(Recipe(**merge(suited, given)), tuple(reasons))


def _suit_fastnet(recipe: Recipe, data: Splits) -> Table:
    """More images get a wider net and fewer epochs; larger images get one more block."""
    count = len(recipe.sample.of(data.train, seed=0))
    side = recipe.sample.size or min(recipe.net.natural_size(data.format.size))
    large = count >= 20_000
    widths = [48, 128, 192] if large else [32, 96, 128]
    return {
        "widths": [32, *widths] if side >= _PHOTO_SIDE else widths,
        "epochs": min(60, max(6, round(4.6 * sqrt(48_000 / count)))),
        "batch_size": next(size for least, size in _BATCH_SIZES if count >= least),
        "translate": 1 if large else min(2, side // 12),
        "scales": [0.66, 0.78, 0.78, 1] if large and side >= 28 else [1],
    }


def _try_mirroring(data: Splits, seed: int, hardware: Hardware) -> tuple[bool, str]:
    """Train a tiny net on plain images, and see whether it does as well on mirror images.

    Where it does, a mirror image is a fair example. For digits and text it does not.
    """
    val = data.val
    if len(val) < 20:
        return False, "Mirroring is off: there are too few validation images to test it."
    unwatched = replace(data, val=val.take(torch.arange(0)))
    with progress.quiet():
        model = learn(Recipe(**_PILOT), unwatched, seed, hardware).model
    plain, mirrored = (
        (model.sweep(model, images).argmax(1) == val.labels).double()
        for images in (val.images, val.images.flip(3))
    )
    loss, error = (plain - mirrored).mean(), (plain - mirrored).std() / sqrt(len(val))
    majority = val.class_counts().max() / len(val)
    has_learned = wilson_interval(plain.sum().item(), len(val))[0] > majority
    safe = bool(has_learned and loss <= min(3 * error, 0.15 * plain.mean()))
    return safe, (
        f"A small trial net got {plain.mean():.0%} of the validation images right and "
        f"{mirrored.mean():.0%} of their mirror images, so mirroring is {'on' if safe else 'off'}."
    )

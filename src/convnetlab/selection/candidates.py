"""The models that the search can try, each as a name, a recipe and the work of trying it."""

from math import inf
from typing import Any, NamedTuple

from convnetlab.data.image_set import Splits
from convnetlab.models.backbones.catalogue import BackboneInfo
from convnetlab.models.nets.base import Shape
from convnetlab.models.nets.cost import layer_costs
from convnetlab.selection.defaults import fastnet_for
from convnetlab.training.probes import patch_head
from convnetlab.training.recipe import Recipe
from convnetlab.training.spec import ModelSpec

_MOST_ENLARGED = 2.2  # a backbone gains from enlarged images, but not without end
_MANY_IMAGES = 2000
_SHORT_IMAGES_SEEN, _SHORT_EPOCHS, _SHORT_BATCH_SIZE = 40_000, 15, 128
_FINE_TUNING_IMAGES_SEEN, _FINE_TUNING_EPOCHS = 1800, (3, 12)


class Candidate(NamedTuple):
    name: str
    recipe: Recipe
    seed_offset: int = 0
    """Added to the fit's seed, so that copies of one recipe in an ensemble differ."""
    work: float = 0
    """The multiply-adds of fitting and testing it."""


def size_for(backbone: BackboneInfo, data: Splits, largest: float = inf) -> int:
    """Choose a backbone's largest size that the images fill, or the one below for many images."""
    limit = min(largest, _MOST_ENLARGED * data.format.side)
    sizes = [size for size in backbone.sizes if size <= limit] or [backbone.sizes[0]]
    return sizes[-2 if len(data.pool) > _MANY_IMAGES and len(sizes) > 1 else -1]


def probe(backbone: BackboneInfo, size: int, data: Splits, **settings: Any) -> Candidate:
    """Describe a head on a backbone's frozen features: on its patches, if the set's size allows."""
    settings = {"head": _head_for(data)} | settings
    recipe = Recipe(
        model=backbone.model, size=size, keep_proportions=True, use_val=True, **settings
    )
    name = f"{backbone.name} at {size} px, {settings['head']} head"
    return Candidate(name, recipe, work=_work(recipe, data, _per_image(backbone, size)))


def from_scratch(data: Splits, **settings: Any) -> Candidate:
    """Describe a fastnet whose width and length suit the data."""
    base = Recipe(model="fastnet")
    recipe = base.change(**fastnet_for(base, data) | settings, use_val=True)
    spec = ModelSpec.for_data(recipe, data)
    layers = layer_costs(spec.rebuild(None).net, Shape(data.format.channels, *spec.size))
    per_image = sum(layer.multiply_adds for layer in layers)
    return Candidate("fastnet from scratch", recipe, work=_work(recipe, data, per_image))


def short_run(data: Splits, **settings: Any) -> Candidate:
    """Describe a fastnet that trains only for long enough to judge labels."""
    usual = fastnet_for(Recipe(model="fastnet"), data)
    epochs = min(usual["epochs"], _SHORT_EPOCHS, max(2, _SHORT_IMAGES_SEEN // len(data.train)))
    batch_size = min(usual["batch_size"], _SHORT_BATCH_SIZE)
    return from_scratch(data, epochs=epochs, batch_size=batch_size, **settings)


def fine_tuned(backbone: BackboneInfo, size: int, data: Splits, **settings: Any) -> Candidate:
    """Describe a backbone that trains on, from the head that was fitted to it."""
    fewest, most = _FINE_TUNING_EPOCHS
    recipe = Recipe(
        model=backbone.model,
        size=size,
        keep_proportions=True,
        finetune=True,
        head=_head_for(data),
        epochs=min(most, max(fewest, round(_FINE_TUNING_IMAGES_SEEN / len(data.train)))),
        resized_crop=0,  # a crop could cut away the one detail that decides the class
        translate=4,
        use_val=True,
        **settings,
    )
    name = f"{backbone.name} at {size} px, fine-tuned"
    return Candidate(name, recipe, work=_work(recipe, data, _per_image(backbone, size)))


def _head_for(data: Splits) -> str:
    return "patches" if patch_head.can_fit(data.pool) else "softmax"


def _per_image(backbone: BackboneInfo, size: int) -> float:
    return backbone.multiply_adds * (size / 224) ** 2


def _work(recipe: Recipe, data: Splits, per_image: float) -> float:
    """Count a pass over all images, and three for each one in each step of training."""
    passes = len(data.pool) + len(data.test)
    if recipe.training:
        schedule, runs = recipe.training.schedule, max(1, recipe.data.folds)
        passes += 3 * runs * schedule.total_steps(len(data.train)) * schedule.batch_size
    return passes * per_image

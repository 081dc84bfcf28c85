"""The models that the search can try, each as a name and a recipe."""

from typing import Any, NamedTuple

from convnetlab.data.image_set import Splits
from convnetlab.models.backbones.catalogue import BackboneInfo
from convnetlab.selection.defaults import fastnet_for
from convnetlab.training.recipe import Recipe

_HEAD_NAMES = {"softmax": "softmax", "rbf": "RBF SVM", "knn": "kNN"}
_LARGEST_FINE_TUNED = 154


class Candidate(NamedTuple):
    name: str
    recipe: Recipe
    seed_offset: int = 0
    """Added to the fit's seed, so that copies of one recipe in an ensemble differ."""


def probe(backbone: BackboneInfo, size: int, head: str = "softmax", **settings: Any) -> Candidate:
    """Describe a head on a backbone's frozen features."""
    recipe = Recipe(model=backbone.model, size=size, head=head, use_val=True, **settings)
    return Candidate(f"{backbone.name} at {size} px, {_HEAD_NAMES[head]}", recipe)


def from_scratch(data: Splits, size: int = 0, **settings: Any) -> Candidate:
    """Describe a fastnet whose width and length suit the data."""
    base = Recipe(model="fastnet", size=size)
    recipe = base.change(**fastnet_for(base, data) | settings, use_val=True)
    return Candidate("fastnet from scratch", recipe)


def fine_tuned(backbone: BackboneInfo, size: int, **settings: Any) -> Candidate:
    """Describe a backbone that trains on, from the head that was fitted to it."""
    recipe = Recipe(
        model=backbone.model,
        size=min(size, _LARGEST_FINE_TUNED),
        finetune=True,
        resized_crop=0,  # a crop could cut away the one detail that decides the class
        translate=4,
        use_val=True,
        **settings,
    )
    return Candidate(f"{backbone.name} at {recipe.data.size} px, fine-tuned", recipe)

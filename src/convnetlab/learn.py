"""One recipe, one seed, one trained model. The test set plays no part here."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.blueprint import Blueprint
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import Splits
from convnetlab.device import Hardware
from convnetlab.metrics import fit_temperature
from convnetlab.nets.backbone import Timm
from convnetlab.nets.custom import UsersModel
from convnetlab.recipe import Recipe
from convnetlab.train.loop import train
from convnetlab.train.monitor import History
from convnetlab.transfer.head import fit_head


@dataclass(frozen=True)
class Learned:
    model: Classifier
    blueprint: Blueprint
    history: History
    val_probabilities: Tensor
    images: int
    """How many it was trained on."""
    passes: int
    """The work that it took, counted in predictions of one image."""
    seconds: float
    notes: tuple[str, ...]


def learn(
    recipe: Recipe, data: Splits, seed: int, hardware: Hardware, module: UsersModel | None = None
) -> Learned:
    started = time.perf_counter()
    images, val = recipe.sample.of(data.train, seed), data.val
    blueprint = Blueprint.draw(recipe, data)
    model = blueprint.initialise(images, seed, module).to(hardware.device)
    notes, passes = [], len(images) + len(val)
    if isinstance(recipe.net, Timm) and recipe.net.pretrained:
        head = fit_head(model, images, val, seed, recipe.net.head_penalty)
        history, val_logits = head.history, head.val_logits
        held_out = (
            torch.cat([head.held_out_logits, val_logits]),
            torch.cat([head.held_out_labels, val.labels]),
        )
        notes.append(f"After cross-validation, the output layer reads {head.choice}.")
    if recipe.training:
        history = train(model, recipe.training, images, val, seed, hardware)
        val_logits = model.logits(val.images)
        held_out = val_logits, val.labels
        passes = round(3 * history[-1]["epoch"] * len(images) * recipe.training.copies)
    temperature = fit_temperature(*held_out)
    model.eval().temperature.fill_(temperature)
    probabilities, seconds = (val_logits / temperature).softmax(1), time.perf_counter() - started
    return Learned(
        model, blueprint, history, probabilities, len(images), passes, seconds, tuple(notes)
    )

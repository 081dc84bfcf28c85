"""Watching a run: learning curves, divergence and early stopping."""

import copy
from math import inf

from torch import Tensor

from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.errors import DivergedError, InputError
from convnetlab.metrics import curve_point
from convnetlab.optim.schedule import Schedule

History = list[dict[str, float]]
"""Loss and accuracy along a run, on plain training images and on the validation images."""

TRAINING_IMAGES_CHECKED = 500


class Monitor:
    """Records the learning curves, and keeps the best weights for early stopping."""

    def __init__(
        self, model: Classifier, schedule: Schedule, images: ImageSet, val: ImageSet, seed: int
    ) -> None:
        if schedule.patience and not len(val):
            raise InputError("patience needs validation images, and this data has too few.")
        watched = {"train": images.sample(TRAINING_IMAGES_CHECKED, seed, "monitor"), "val": val}
        self.watched = {split: images for split, images in watched.items() if len(images)}
        self.model, self.patience = model, schedule.patience
        self.history: History = []
        self.best_weights: dict[str, Tensor] = {}
        self._best_loss, self._waited = inf, 0

    def check(self, step: int, epoch: float) -> None:
        row = {"step": step, "epoch": epoch}
        for name, images in self.watched.items():
            logits = self.model.sweep(self.model, images.images)
            require_finite(logits, step)
            row |= curve_point(name, logits, images.labels)
        self.history.append(row)
        self._waited += 1
        if self.patience and row["val_loss"] < self._best_loss:
            self._best_loss, self._waited = row["val_loss"], 0
            self.best_weights = copy.deepcopy(self.model.net.state_dict())

    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self._waited


def require_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise DivergedError(
            f"Training diverged: by step {step} the loss was no longer a number. "
            "Lower the learning rate, as in --set lr=0.001."
        )

"""Watching a run: learning curves, divergence and early stopping."""

import copy

from torch import Tensor

from convnetlab.data.image_set import ImageSet
from convnetlab.models.classifier import Classifier, ViewConfig
from convnetlab.training.history import History, curve_point
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.utils.errors import DivergedError, InputError

TRAINING_IMAGES_CHECKED = 500


class Monitor:
    """Records the learning curves, and keeps the weights of a moment that matters later."""

    def __init__(
        self, model: Classifier, schedule: Schedule, images: ImageSet, val: ImageSet, seed: int
    ) -> None:
        if schedule.patience and not len(val):
            raise InputError("patience needs validation images, and this data has too few.")
        watched = {"train": images.sample(TRAINING_IMAGES_CHECKED, seed, "monitor"), "val": val}
        self.watched = {split: images for split, images in watched.items() if len(images)}
        one_view = ViewConfig(
            model.view_config.size, model.view_config.window
        )  # TTA costs ten times as much
        self.model = Classifier(model.net, model.task, model.format, one_view)
        self.model.to(model.device)
        self.patience = schedule.patience
        self.history: History = []
        self.kept_weights: dict[str, Tensor] = {}
        """The best ones, for early stopping; or the last before the validation images joined in."""

    def check(self, step: int, epoch: float, *, keep: bool = False) -> None:
        row = {"step": step, "epoch": epoch}
        for name, images in self.watched.items():
            logits = self.model.predictor().predict_batches(images.images)
            require_finite(logits, step)
            row |= curve_point(self.model.task, name, logits, images.labels)
        self.history.append(row)
        if keep or (self.patience and not self._checks_since_the_best()):
            self.kept_weights = copy.deepcopy(self.model.net.state_dict())

    def out_of_patience(self) -> bool:
        return (
            bool(self.patience and self.history) and self._checks_since_the_best() >= self.patience
        )

    def _checks_since_the_best(self) -> int:
        losses = [row["val_loss"] for row in self.history]
        return len(losses) - 1 - losses.index(min(losses))


def require_finite(values: Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise DivergedError(
            f"Training diverged: by step {step} the loss was no longer a number. "
            "Lower the learning rate, as in --set lr=0.001."
        )

"""Evaluation during training: learning curves, divergence and early stopping."""

import copy

import torch
from torch import Tensor, nn

from convnetlab.data.image_set import ImageSet
from convnetlab.models.classifier import Classifier, ViewConfig
from convnetlab.models.modules import copy_of
from convnetlab.training.cuda_graph import is_built_in
from convnetlab.training.history import History, curve_point
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.utils.errors import DivergedError, InputError

TRAINING_IMAGES_CHECKED = 500
_IMAGES_FOR_STATISTICS = 128


class Monitor:
    """The learning curves of a run, and a snapshot of weights that are needed after it."""

    def __init__(
        self, model: Classifier, schedule: Schedule, images: ImageSet, val: ImageSet, seed: int
    ) -> None:
        if schedule.patience and not len(val):
            raise InputError("patience needs validation images, and this data has too few.")
        eval_sets = {"train": images.sample(TRAINING_IMAGES_CHECKED, seed, "monitor"), "val": val}
        self.eval_sets = {split: images for split, images in eval_sets.items() if len(images)}
        # TTA would cost ten times as much.
        one_view = ViewConfig(model.view_config.size, model.view_config.window)
        self.model = Classifier(model.net, model.task, model.format, one_view)
        self.model.to(model.device)
        self.patience = schedule.patience
        self.history: History = []
        self.kept_weights: dict[str, Tensor] = {}
        """The best ones, for early stopping; or the last before the validation images joined in."""

    def check(self, step: int, epoch: float, *, keep: bool, is_last: bool) -> None:
        """Add a row to the learning curves. Snapshot the weights if `keep`, or for `patience`."""
        row = {"step": step, "epoch": epoch}
        model = self.model if is_last else self.with_current_statistics()
        for name, images in self.eval_sets.items():
            logits = model.predictor().predict_batches(images.images)
            require_finite(logits, step)
            row |= curve_point(self.model.task, name, logits, images.labels)
        self.history.append(row)
        if keep or (self.patience and not self._checks_since_the_best()):
            self.kept_weights = copy.deepcopy(model.net.state_dict())

    def out_of_patience(self) -> bool:
        """Say whether to stop early, because the validation loss has stopped falling."""
        return (
            bool(self.patience and self.history) and self._checks_since_the_best() >= self.patience
        )

    @torch.no_grad()
    def with_current_statistics(self) -> Classifier:
        """Copy the model, and measure the statistics of its batch normalisation afresh.

        Running statistics lag behind the weights. While those still move fast, that can leave a
        net no better than chance on pictures with a plain background.
        """
        layers = self.model.named_modules()
        names = [name for name, one in layers if isinstance(one, nn.BatchNorm2d) and one.training]
        if not names or not is_built_in(self.model):
            return self.model
        model, images = copy_of(self.model).eval(), self.eval_sets["train"].images
        for name in names:
            vars(model.get_submodule(name).train())["momentum"] = 1
        count = min(_IMAGES_FOR_STATISTICS, model.predictor().batch_size)
        model(images[:count].to(model.device))
        return model.eval()

    def _checks_since_the_best(self) -> int:
        losses = [row["val_loss"] for row in self.history]
        return len(losses) - 1 - losses.index(min(losses))


def require_finite(values: Tensor, step: int) -> None:
    """Raise `DivergedError` if any value is NaN or infinite."""
    if not values.isfinite().all():
        raise DivergedError(
            f"Training diverged: by step {step} the loss was no longer a number. "
            "Lower the learning rate, as in --set lr=0.001."
        )

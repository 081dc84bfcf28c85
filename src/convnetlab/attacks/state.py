"""The bookkeeping of all attacks: which images are not fooled yet, and which successes are real."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.attacks.norm_balls import Ball
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.tasks.base import Task
from convnetlab.utils.progress import ProgressCallback


@dataclass(frozen=True)
class AttackResult:
    """For every image: the best adversarial image so far, its logits, and whether it succeeds."""

    images: Tensor
    logits: Tensor
    success: Tensor


@dataclass
class AttackState:
    """One attack in progress on a batch. Its per-image fields shrink as images are fooled."""

    engine: GradientEngine
    result: AttackResult
    generator: torch.Generator
    targeted: bool
    early_stop: bool
    ball: Ball
    classes: Tensor
    """The true classes or, if `targeted`, the wanted ones."""
    rows: Tensor
    """Where these images are in `result`."""
    progress: ProgressCallback = None
    wrong_classes: Tensor | None = None
    """For each image, one wrong class to aim at, though any wrong class will do."""

    def __len__(self) -> int:
        return len(self.rows)

    def objective_gradient(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the logits, the objective to maximise and its gradient."""
        classes = self.classes
        if self.wrong_classes is not None:
            classes = torch.stack([classes, self.wrong_classes], 1)
        logits, gradient = self.engine.gradient(pixels, self._objective, classes)
        return logits, self._objective(logits, classes), gradient.nan_to_num_(0, 0, 0)

    def margin(self, logits: Tensor) -> Tensor:
        """Compute each image's margin, which is above zero where the attack succeeds."""
        margin = self.engine.task.margin(logits, self.classes)
        return margin if self.targeted else -margin

    def drop_fooled(self, pixels: Tensor, logits: Tensor, *per_image: Tensor) -> tuple[Tensor, ...]:
        """Record confirmed successes, and drop their rows from `pixels` and `per_image`."""
        if self.early_stop and (unconfirmed := self.margin(logits) > 0).any():
            self._record(pixels, unconfirmed)
            if (robust_mask := ~self.result.success[self.rows]).logical_not().any():
                self.keep(robust_mask)
                return tuple(tensor[robust_mask] for tensor in (pixels, *per_image))
        return pixels, *per_image

    def finish(self, pixels: Tensor) -> None:
        """Record the last attempt on each remaining image."""
        if len(self):
            self._record(pixels, torch.ones_like(self.rows, dtype=torch.bool))

    def keep(self, chosen: Tensor) -> None:
        """Narrow the state to the chosen images, in place."""
        self.ball, self.classes = self.ball.take(chosen), self.classes[chosen]
        self.rows = self.rows[chosen]
        self.wrong_classes = None if self.wrong_classes is None else self.wrong_classes[chosen]

    def _record(self, pixels: Tensor, chosen: Tensor) -> None:
        """Round to 8 bits, classify as `predict` does, and store. A failure replaces no success."""
        images, rows = self.ball.take(chosen).to_8_bits(pixels[chosen]), self.rows[chosen]
        logits = self.engine.predict_logits(images)
        fooled = is_success(self.engine.task, logits, self.classes[chosen], targeted=self.targeted)
        better = fooled | ~self.result.success[rows]
        rows = rows[better]
        self.result.images[rows], self.result.logits[rows] = images[better], logits[better]
        self.result.success[rows] = fooled[better]

    def _objective(self, logits: Tensor, classes: Tensor) -> Tensor:
        if classes.ndim == 2:
            return class_score(logits, classes[:, 1]) - class_score(logits, classes[:, 0])
        log_odds = self.engine.task.log_odds_against(logits, classes)
        return -log_odds if self.targeted else log_odds


def is_success(task: Task, logits: Tensor, classes: Tensor, *, targeted: bool) -> Tensor:
    """Tell for each image whether the answer is wrong or, if `targeted`, the wanted class."""
    return task.is_right(task.answer(logits), classes) == targeted

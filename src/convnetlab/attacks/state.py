"""The bookkeeping that all attacks share: who still stands, and which successes are real."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convnetlab.attacks.norm_balls import Ball
from convnetlab.models.gradients.engine import GradientEngine, class_score
from convnetlab.tasks.base import Task
from convnetlab.utils.progress import ProgressCallback


@dataclass(frozen=True)
class AttackResult:
    """For every image: the best result so far, and the model's verdict on it."""

    images: Tensor
    logits: Tensor
    success: Tensor


@dataclass
class AttackState:
    """One search on the images that still stand. Its fields shrink as they are fooled."""

    engine: GradientEngine
    spoils: AttackResult
    generator: torch.Generator
    targeted: bool
    early_stop: bool
    ball: Ball
    classes: Tensor
    """The true classes or, if `targeted`, the wanted ones."""
    rows: Tensor
    """Where these images are in `spoils`."""
    progress: ProgressCallback = None
    rivals: Tensor | None = None
    """For each image, one wrong class to aim at, though any wrong class will do."""

    def __len__(self) -> int:
        return len(self.rows)

    def climb(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the objective to maximise and its gradient."""
        aims = self.classes if self.rivals is None else torch.stack([self.classes, self.rivals], 1)
        logits, gradient = self.engine.gradient(pixels, self._objective, aims)
        return logits, self._objective(logits, aims), gradient.nan_to_num_(0, 0, 0)

    def margin(self, logits: Tensor) -> Tensor:
        """Above zero where the attack has reached its goal."""
        lead = self.engine.task.margin(logits, self.classes)
        return lead if self.targeted else -lead

    def drop_fooled(self, pixels: Tensor, logits: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Confirm the seeming successes. Returns `pixels` and `state` for the images still up."""
        if self.early_stop and (seeming := self.margin(logits) > 0).any():
            self._submit(pixels, seeming)
            if (standing := ~self.spoils.success[self.rows]).logical_not().any():
                self.keep(standing)
                return tuple(tensor[standing] for tensor in (pixels, *state))
        return pixels, *state

    def finish(self, pixels: Tensor) -> None:
        """Hand in the last attempt on each image."""
        if len(self):
            self._submit(pixels, torch.ones_like(self.rows, dtype=torch.bool))

    def keep(self, chosen: Tensor) -> None:
        self.ball, self.classes = self.ball.take(chosen), self.classes[chosen]
        self.rows = self.rows[chosen]
        self.rivals = None if self.rivals is None else self.rivals[chosen]

    def _submit(self, pixels: Tensor, chosen: Tensor) -> None:
        """Only the 8-bit image counts, and only the model as `predict` runs it may judge."""
        images, rows = self.ball.take(chosen).to_8_bits(pixels[chosen]), self.rows[chosen]
        logits = self.engine.verdict(images)
        fooled = reached(self.engine.task, logits, self.classes[chosen], targeted=self.targeted)
        better = fooled | ~self.spoils.success[rows]
        rows = rows[better]
        self.spoils.images[rows], self.spoils.logits[rows] = images[better], logits[better]
        self.spoils.success[rows] = fooled[better]

    def _objective(self, logits: Tensor, aims: Tensor) -> Tensor:
        if aims.ndim == 2:
            return class_score(logits, aims[:, 1]) - class_score(logits, aims[:, 0])
        log_odds = self.engine.task.log_odds_against(logits, aims)
        return -log_odds if self.targeted else log_odds


def reached(task: Task, logits: Tensor, classes: Tensor, *, targeted: bool) -> Tensor:
    return task.is_right(task.answer(logits), classes) == targeted

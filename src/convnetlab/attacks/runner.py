"""Running an attack on a batch of any size."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convnetlab.attacks.gradient_based import apgd, fgsm, pgd
from convnetlab.attacks.norm_balls import BALLS, LEVEL, Norm, read_eps
from convnetlab.attacks.square import square
from convnetlab.attacks.state import AttackResult, AttackState, reached
from convnetlab.models.gradients.arguments import Classes, as_classes, as_pixels
from convnetlab.models.gradients.engine import GradientEngine
from convnetlab.tasks.base import Task
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import InputError, unknown
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.seeding import stream
from convnetlab.utils.stats import accuracy_interval
from convnetlab.utils.terminal import show_bars

logger = logging.getLogger(__name__)

Search = Callable[[AttackState, int], None]

SEARCHES: dict[str, tuple[Search, int]] = {
    "fgsm": (fgsm, 1),
    "pgd": (pgd, 20),
    "apgd": (apgd, 100),
    "square": (square, 5000),
}
"""Each with its usual number of steps."""
METHODS = (*SEARCHES, "auto")

_RIVALS = 9
_CURVE_IMAGES = 200
_FIRST_QUERIES = 1000
_VALUES_AT_ONCE = 2**22  # a search holds about ten copies of its images


@dataclass(frozen=True, eq=False, repr=False)
class Attack(Displayable):
    images: Tensor
    """Within the budget, with the values of an 8-bit file. Where it failed, the last attempt."""
    success: Tensor
    """Whether the model gets the image wrong or, given a target, answers with that."""
    labels: Tensor
    clean_logits: Tensor
    logits: Tensor
    originals: Tensor
    task: Task
    masked_gradients: bool = False
    """Whether `auto` found that gradients mislead: then the true robustness may be lower still."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's names for them, or else their positions."""
        return self.task.classes

    @property
    def clean_accuracy(self) -> float:
        return self._is_right(self.clean_logits).cpu().double().mean().item()

    @property
    def robust(self) -> Tensor:
        """Which images are classified rightly both before and after."""
        return self._is_right(self.clean_logits) & self._is_right(self.logits)

    @property
    def robust_accuracy(self) -> float:
        return self.robust.cpu().double().mean().item()

    def summary(self, groups: Tensor | None = None) -> dict[str, Any]:
        """The accuracies, with an interval that counts any `groups` that the images come in."""
        return {
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "interval": accuracy_interval(self.robust.cpu(), groups),
            "success_rate": self.success.cpu().double().mean().item(),
            "count": len(self.images),
            "masked_gradients": self.masked_gradients,
        }

    def _is_right(self, logits: Tensor) -> Tensor:
        return self.task.is_right(self.task.answer(logits), self.labels)

    def __repr__(self) -> str:
        accuracies = f"{self.clean_accuracy:.1%} clean, {self.robust_accuracy:.1%} under attack"
        return f"Attack({len(self.images)} images: {accuracies})"


@torch.inference_mode(False)
def attack(
    model: nn.Module,
    images: Any,
    labels: Classes = None,
    *,
    method: str = "pgd",
    eps: float | str = 8 / 255,
    norm: Norm = "linf",
    steps: int | None = None,
    restarts: int = 1,
    target: Classes = None,
    early_stop: bool = True,
    seed: int = 0,
    progress: ProgressCallback = show_bars,
) -> Attack:
    """Look for images within `eps` of these that the model gets wrong, or takes for `target`.

    `eps` is in pixel units of [0, 1]. Without `labels`, the model's own answers count as right.
    With `early_stop`, the search leaves an image as soon as it is fooled.
    """
    budget = check_attack(method, eps, norm, steps, restarts)
    pixels = as_pixels(images)
    how = AttackOptions(method, norm, steps, restarts, early_stop, seed, progress)
    return _attack(model, how.engine(model, pixels), pixels, labels, target, budget, how)


class AttackOptions(NamedTuple):
    method: str = "pgd"
    norm: Norm = "linf"
    steps: int | None = None
    restarts: int = 1
    early_stop: bool = True
    seed: int = 0
    progress: ProgressCallback = None

    def engine(self, model: nn.Module, pixels: Tensor) -> GradientEngine:
        return GradientEngine(model, pixels, bf16=self.method != "fgsm")


def _attack(
    model: nn.Module,
    engine: GradientEngine,
    pixels: Tensor,
    labels: Classes,
    target: Classes,
    budget: float,
    how: AttackOptions,
) -> Attack:
    (method, norm, steps, restarts, early_stop, seed, progress), home = how, pixels.device
    pixels = engine.layout(pixels.to(engine.device))  # so that steps need no reordering
    clean = engine.verdict(pixels)
    truth = (
        engine.task.answer(clean)
        if labels is None
        else as_classes(labels, model, engine, len(pixels))
    )
    aims = truth if target is None else as_classes(target, model, engine, len(pixels))
    targeted = target is not None
    spoils = AttackResult(
        pixels.clone(), clean.clone(), reached(engine.task, clean, aims, targeted=targeted)
    )
    ball, generator = BALLS[norm](pixels, budget), stream(seed, "attack", engine.device)
    everything = torch.arange(len(pixels), device=engine.device)
    early_stop = early_stop and method != "fgsm"
    whole = AttackState(
        engine, spoils, generator, targeted, early_stop, ball, aims, everything, progress
    )

    masked = False
    if budget:
        ball.check()
    for _ in range(restarts if budget else 0):
        if method == "auto":
            masked |= _worst_case(whole, clean, steps or SEARCHES["apgd"][1])
        else:
            search, usual_steps = SEARCHES[method]
            _run(whole, search, steps or usual_steps, method)
    results = spoils.images, spoils.success, truth, clean, spoils.logits, pixels
    found, success, truth, clean, logits, pixels = (tensor.to(home) for tensor in results)
    return Attack(found.contiguous(), success, truth, clean, logits, pixels, engine.task, masked)


def check_attack(
    method: str, eps: float | str, norm: str, steps: int | None, restarts: int
) -> float:
    """Returns the budget as a number."""
    if method not in METHODS:
        raise unknown("attack", method, METHODS)
    if restarts < 1 or (steps is not None and steps < 1):
        raise InputError("steps and restarts must be at least 1.")
    if method == "fgsm" and (restarts > 1 or steps not in {None, 1}):
        raise InputError("fgsm takes one step and has no restarts. For more, use pgd.")
    return read_eps(eps, norm)


@torch.inference_mode(False)
def robustness_curve(
    model: nn.Module, images: Tensor, labels: Tensor, budgets: Sequence[float], **options: Any
) -> tuple[Tensor, Attack]:
    """Which images stand at each of the rising budgets, (budgets, N), and what felled the others.

    An image that falls to a small budget has fallen to all the larger ones.
    """
    how, pixels = AttackOptions(**options), as_pixels(images)
    engine = how.engine(model, pixels)
    merged, standing = _attack(model, engine, pixels, labels, None, 0, how), []
    for budget in budgets:
        if budget and (rows := merged.robust).any():
            result = _attack(model, engine, pixels[rows], labels[rows], None, budget, how)
            merged.images[rows], merged.logits[rows] = result.images, result.logits
            merged.success[rows] = result.success
        standing.append(merged.robust)
    return torch.stack(standing), merged


def curve_up_to(
    result: Attack,
    model: nn.Module,
    images: Tensor,
    eps: float,
    norm: Norm,
    method: str,
    progress: ProgressCallback = None,
) -> tuple[list[float], Tensor]:
    """Budgets from zero to that of a finished attack, and which of its first images stand at each.

    Only the images that fell can fall sooner, and a quick attack finds most of that.
    """
    budgets = [0, *(part for part in (eps / 8, eps / 4, eps / 2) if part > 0.999 * LEVEL)]
    robust = result.robust[:_CURVE_IMAGES]
    standing, fell = robust.repeat(len(budgets) + 1, 1), (~robust).nonzero()[:, 0]
    if len(fell):
        quick = {
            "norm": norm,
            "method": "fgsm" if method == "fgsm" else "pgd",
            "progress": progress,
        }
        standing[:-1, fell], _ = robustness_curve(
            model, images[fell], result.labels[fell], budgets, **quick
        )
    return [*budgets, eps], standing


def _run(whole: AttackState, search: Search, steps: int, description: str) -> int:
    """Search the images that still stand, in chunks. Returns how many of them fell."""
    before = whole.spoils.success.clone()
    rows = whole.rows[~before] if whole.early_stop else whole.rows
    with track(whole.progress, f"Attacking with {description}", len(rows)) as advance:
        for chunk in rows.split(max(1, _VALUES_AT_ONCE // whole.ball.centre[0].numel())):
            if len(chunk):
                hunt = replace(whole)
                hunt.keep(chunk)
                search(hunt, steps)
                advance(len(chunk))
    return int((whole.spoils.success & ~before).sum())


def _worst_case(whole: AttackState, clean: Tensor, steps: int) -> bool:
    """APGD, APGD aimed at each likely class, then Square. Returns whether gradients are masked."""
    by_gradients = _run(whole, apgd, steps, "apgd")
    if not whole.targeted:
        others = clean.scatter(1, whole.classes[:, None], -torch.inf)
        for rivals in others.topk(min(_RIVALS, clean.shape[1] - 1)).indices.T:
            by_gradients += _run(replace(whole, rivals=rivals), apgd, steps, "targeted apgd")
    # With sound gradients, a blind search adds next to nothing, so it starts with few queries.
    blind = _run(whole, square, _FIRST_QUERIES, "square")
    masked = blind > 0.05 * by_gradients or _has_no_gradient(whole)
    if masked:
        _run(whole, square, SEARCHES["square"][1], "square")
        logger.warning("This model's gradients seem masked: it may be less robust than it looks.")
    return masked


def _has_no_gradient(whole: AttackState) -> bool:
    hunt = replace(whole)
    hunt.keep(whole.rows[~whole.spoils.success][: whole.engine.batch_size])
    return len(hunt) > 0 and not hunt.climb(hunt.ball.centre)[2].any()

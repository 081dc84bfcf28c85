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
from convnetlab.attacks.state import AttackResult, AttackState, is_success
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

AttackFunction = Callable[[AttackState, int], None]

ATTACKS: dict[str, tuple[AttackFunction, int]] = {
    "fgsm": (fgsm, 1),
    "pgd": (pgd, 20),
    "apgd": (apgd, 100),
    "square": (square, 5000),
}
"""Each attack's function, with its default number of steps."""
METHODS = (*ATTACKS, "auto")

_MAX_WRONG_CLASSES = 9
_CURVE_IMAGES = 200
_FIRST_QUERIES = 1000
_VALUES_PER_CHUNK = 2**22  # an attack holds about ten copies of its images


@dataclass(frozen=True, eq=False, repr=False)
class Attack(Displayable):
    """The result of `attack`: the adversarial images, and the logits before and after."""

    images: Tensor
    """Within ε, with the values of an 8-bit file. Where it failed, the last attempt."""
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
        """The model's class names, or else the positions of the classes."""
        return self.task.classes

    @property
    def clean_accuracy(self) -> float:
        return self._is_right(self.clean_logits).cpu().double().mean().item()

    @property
    def robust(self) -> Tensor:
        """A mask of the images that are classified correctly both before and after."""
        return self._is_right(self.clean_logits) & self._is_right(self.logits)

    @property
    def robust_accuracy(self) -> float:
        return self.robust.cpu().double().mean().item()

    def summary(self, groups: Tensor | None = None) -> dict[str, Any]:
        """Return the accuracies, with an interval that allows for the images' `groups`."""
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
    With `early_stop`, the attack leaves an image as soon as it is fooled.
    """
    eps = check_attack(method, eps, norm, steps, restarts)
    pixels = as_pixels(images)
    options = AttackOptions(method, norm, steps, restarts, early_stop, seed, progress)
    return _attack(model, options.engine(model, pixels), pixels, labels, target, eps, options)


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
    eps: float,
    options: AttackOptions,
) -> Attack:
    method, norm, steps, restarts, early_stop, seed, progress = options
    input_device = pixels.device
    pixels = engine.layout(pixels.to(engine.device))  # so that steps need no reordering
    clean_logits = engine.predict_logits(pixels)
    truth = (
        engine.task.answer(clean_logits)
        if labels is None
        else as_classes(labels, model, engine, len(pixels))
    )
    classes = truth if target is None else as_classes(target, model, engine, len(pixels))
    targeted = target is not None
    result = AttackResult(
        pixels.clone(),
        clean_logits.clone(),
        is_success(engine.task, clean_logits, classes, targeted=targeted),
    )
    ball, generator = BALLS[norm](pixels, eps), stream(seed, "attack", engine.device)
    all_rows = torch.arange(len(pixels), device=engine.device)
    early_stop = early_stop and method != "fgsm"
    full_state = AttackState(
        engine, result, generator, targeted, early_stop, ball, classes, all_rows, progress
    )

    is_masked = False
    if eps:
        ball.check()
    for _ in range(restarts if eps else 0):
        if method == "auto":
            is_masked |= _run_auto(full_state, clean_logits, steps or ATTACKS["apgd"][1])
        else:
            function, default_steps = ATTACKS[method]
            _run_in_chunks(full_state, function, steps or default_steps, method)
    tensors = result.images.contiguous(), result.success, truth, clean_logits, result.logits, pixels
    images, success, truth, clean_logits, logits, pixels = (t.to(input_device) for t in tensors)
    return Attack(images, success, truth, clean_logits, logits, pixels, engine.task, is_masked)


def check_attack(
    method: str, eps: float | str, norm: str, steps: int | None, restarts: int
) -> float:
    """Check an attack's arguments, and return ε as a number."""
    if method not in METHODS:
        raise unknown("attack", method, METHODS)
    if restarts < 1 or (steps is not None and steps < 1):
        raise InputError("steps and restarts must be at least 1.")
    if method == "fgsm" and (restarts > 1 or steps not in {None, 1}):
        raise InputError("fgsm takes one step and has no restarts. For more, use pgd.")
    return read_eps(eps, norm)


@torch.inference_mode(False)
def robustness_curve(
    model: nn.Module, images: Tensor, labels: Tensor, epsilons: Sequence[float], **kwargs: Any
) -> tuple[Tensor, Attack]:
    """Attack at each of the rising `epsilons`. An image once fooled stays so at all larger ones.

    Returns the robust mask, (epsilons, N), and an `Attack` with the first success on each image.
    """
    options, pixels = AttackOptions(**kwargs), as_pixels(images)
    engine = options.engine(model, pixels)
    merged, robust_mask = _attack(model, engine, pixels, labels, None, 0, options), []
    for eps in epsilons:
        if eps and (rows := merged.robust).any():
            result = _attack(model, engine, pixels[rows], labels[rows], None, eps, options)
            merged.images[rows], merged.logits[rows] = result.images, result.logits
            merged.success[rows] = result.success
        robust_mask.append(merged.robust)
    return torch.stack(robust_mask), merged


def curve_up_to(
    result: Attack,
    model: nn.Module,
    images: Tensor,
    eps: float,
    norm: Norm,
    method: str,
    progress: ProgressCallback = None,
) -> tuple[list[float], Tensor]:
    """Compute the robustness curve of a finished attack's first images, from zero to its `eps`.

    Returns the epsilons and the robust mask. Only fooled images can be fooled at a smaller ε, and
    a quick attack finds most of those.
    """
    epsilons = [0, *(part for part in (eps / 8, eps / 4, eps / 2) if part > 0.999 * LEVEL)]
    robust = result.robust[:_CURVE_IMAGES]
    robust_mask, fooled_rows = robust.repeat(len(epsilons) + 1, 1), (~robust).nonzero()[:, 0]
    if len(fooled_rows):
        quick = {
            "norm": norm,
            "method": "fgsm" if method == "fgsm" else "pgd",
            "progress": progress,
        }
        robust_mask[:-1, fooled_rows], _ = robustness_curve(
            model, images[fooled_rows], result.labels[fooled_rows], epsilons, **quick
        )
    return [*epsilons, eps], robust_mask


def _run_in_chunks(
    full_state: AttackState, function: AttackFunction, steps: int, description: str
) -> int:
    """Attack the remaining images in chunks, and return how many are newly fooled."""
    before = full_state.result.success.clone()
    rows = full_state.rows[~before] if full_state.early_stop else full_state.rows
    with track(full_state.progress, f"Attacking with {description}", len(rows)) as advance:
        for chunk in rows.split(max(1, _VALUES_PER_CHUNK // full_state.ball.centre[0].numel())):
            if len(chunk):
                state = replace(full_state)
                state.keep(chunk)
                function(state, steps)
                advance(len(chunk))
    return int((full_state.result.success & ~before).sum())


def _run_auto(full_state: AttackState, clean_logits: Tensor, steps: int) -> bool:
    """Run APGD, APGD aimed at each likely class, then Square. Tell if gradients are masked."""
    by_gradients = _run_in_chunks(full_state, apgd, steps, "apgd")
    if not full_state.targeted:
        others = clean_logits.scatter(1, full_state.classes[:, None], -torch.inf)
        for wrong in others.topk(min(_MAX_WRONG_CLASSES, others.shape[1] - 1)).indices.T:
            aimed = replace(full_state, wrong_classes=wrong)
            by_gradients += _run_in_chunks(aimed, apgd, steps, "targeted apgd")
    # With sound gradients, Square adds next to nothing, so it starts with few queries.
    by_square = _run_in_chunks(full_state, square, _FIRST_QUERIES, "square")
    is_masked = by_square > 0.05 * by_gradients or _has_no_gradient(full_state)
    if is_masked:
        _run_in_chunks(full_state, square, ATTACKS["square"][1], "square")
        logger.warning("This model's gradients seem masked: it may be less robust than it looks.")
    return is_masked


def _has_no_gradient(full_state: AttackState) -> bool:
    state = replace(full_state)
    state.keep(full_state.rows[~full_state.result.success][: full_state.engine.batch_size])
    return len(state) > 0 and not state.objective_gradient(state.ball.centre)[2].any()

"""Attacks that follow the gradient."""

from itertools import pairwise
from math import ceil

import torch

from convnetlab.attacks.state import AttackState
from convnetlab.data.transforms import each

# The shares of an APGD run after which it checks whether to halve its step size.
_STEP_SIZE_CHECKS = (0, 0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93, 0.99)


def fgsm(state: AttackState, steps: int) -> None:
    """Take one gradient step of size ε (Goodfellow et al. 2015)."""
    ball = state.ball
    gradient = state.objective_gradient(ball.centre)[2]
    state.finish(ball.project(ball.centre + ball.eps * ball.steepest(gradient)))


def pgd(state: AttackState, steps: int) -> None:
    """Run PGD from a random start, with steps that shrink from ε to 0 (after Madry et al. 2018)."""
    pixels = state.ball.random_point(state.generator)
    for step in range(steps):
        logits, _, gradient = state.objective_gradient(pixels)
        pixels, gradient = state.drop_fooled(pixels, logits, gradient)
        if not len(state):
            break
        step_size = state.ball.eps * (1 - step / steps) * max(1, 2 / steps)
        pixels = state.ball.project(pixels.add_(state.ball.steepest(gradient), alpha=step_size))
    state.finish(pixels)


def apgd(state: AttackState, steps: int) -> None:
    """Run PGD with momentum, halving the step of an image that stalls (Croce and Hein 2020)."""
    check_steps = sorted({ceil(share * steps) for share in _STEP_SIZE_CHECKS})
    check_intervals = {end: end - start for start, end in pairwise(check_steps)}
    pixels = previous = best = state.ball.random_point(state.generator)
    best_gradient = torch.zeros_like(pixels)
    last = best_value = at_check = torch.full((len(state),), -torch.inf, device=pixels.device)
    # For each image: its step size, and how often its objective rose since the last check.
    alpha, rises = torch.full_like(last, 2 * state.ball.eps), torch.zeros_like(last)
    for step in range(steps + 1):
        logits, value, gradient = state.objective_gradient(pixels)
        rises, last = rises + (value > last) * (step > 0), value
        improved = each(value > best_value)
        best, best_gradient = pixels.where(improved, best), gradient.where(improved, best_gradient)
        best_value = torch.maximum(value, best_value)

        rest = gradient, previous, best, best_gradient, last, best_value, at_check, alpha, rises
        pixels, *kept = state.drop_fooled(pixels, logits, *rest)
        gradient, previous, best, best_gradient, last, best_value, at_check, alpha, rises = kept
        if not len(state):
            break
        if step in check_intervals:
            stalled = (rises < 0.75 * check_intervals[step]) | (best_value <= at_check)
            pixels = best.where(each(stalled), pixels)
            gradient = best_gradient.where(each(stalled), gradient)
            alpha, rises = alpha / (1 + stalled), torch.zeros_like(rises)
            # A step size that was just halved is not halved again for lack of a new best.
            at_check = best_value.masked_fill(stalled, -torch.inf)

        projected = state.ball.project(pixels.addcmul(each(alpha), state.ball.steepest(gradient)))
        with_momentum = projected.lerp(2 * pixels - previous, 0.25) if step else projected
        previous, pixels = pixels, state.ball.project(with_momentum)
    state.finish(best)

"""Attacks that follow the gradient."""

from itertools import pairwise
from math import ceil

import torch

from convnetlab.attacks.state import AttackState
from convnetlab.data.transforms import each

# The shares of an APGD run after which it reviews its step size.
_REVIEWS = (0, 0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93, 0.99)


def fgsm(hunt: AttackState, steps: int) -> None:
    """One step of ε (Goodfellow et al. 2015)."""
    ball = hunt.ball
    gradient = hunt.climb(ball.centre)[2]
    hunt.finish(ball.project(ball.centre + ball.eps * ball.steepest(gradient)))


def pgd(hunt: AttackState, steps: int) -> None:
    """From a random start, with steps that shrink from ε to nothing (after Madry et al. 2018)."""
    pixels = hunt.ball.random_point(hunt.generator)
    for step in range(steps):
        logits, _, gradient = hunt.climb(pixels)
        pixels, gradient = hunt.drop_fooled(pixels, logits, gradient)
        if not len(hunt):
            break
        length = hunt.ball.eps * (1 - step / steps) * max(1, 2 / steps)
        pixels = hunt.ball.project(pixels.add_(hunt.ball.steepest(gradient), alpha=length))
    hunt.finish(pixels)


def apgd(hunt: AttackState, steps: int) -> None:
    """PGD with momentum, whose step halves for an image that stalls (Croce and Hein 2020)."""
    marks = sorted({ceil(share * steps) for share in _REVIEWS})
    reviews = {end: end - start for start, end in pairwise(marks)}
    pixels = previous = best = hunt.ball.random_point(hunt.generator)
    best_gradient = torch.zeros_like(pixels)
    last = best_value = at_review = torch.full((len(hunt),), -torch.inf, device=pixels.device)
    length, gains = torch.full_like(last, 2 * hunt.ball.eps), torch.zeros_like(last)
    for step in range(steps + 1):
        logits, value, gradient = hunt.climb(pixels)
        gains, last = gains + (value > last) * (step > 0), value
        improved = each(value > best_value)
        best, best_gradient = pixels.where(improved, best), gradient.where(improved, best_gradient)
        best_value = torch.maximum(value, best_value)

        state = gradient, previous, best, best_gradient, last, best_value, at_review, length, gains
        pixels, *kept = hunt.drop_fooled(pixels, logits, *state)
        gradient, previous, best, best_gradient, last, best_value, at_review, length, gains = kept
        if not len(hunt):
            break
        if step in reviews:
            stalled = (gains < 0.75 * reviews[step]) | (best_value <= at_review)
            pixels = best.where(each(stalled), pixels)
            gradient = best_gradient.where(each(stalled), gradient)
            length, gains = length / (1 + stalled), torch.zeros_like(gains)
            at_review = best_value.masked_fill(stalled, -torch.inf)  # one just halved gets a chance

        plain = hunt.ball.project(pixels.addcmul(each(length), hunt.ball.steepest(gradient)))
        ahead = plain.lerp(2 * pixels - previous, 0.25) if step else plain
        previous, pixels = pixels, hunt.ball.project(ahead)
    hunt.finish(best)

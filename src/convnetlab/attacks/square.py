"""The Square attack, which needs no gradient (Andriushchenko et al. 2020)."""

from bisect import bisect_left
from math import sqrt

import torch
from torch import Tensor

from convnetlab.attacks.norm_balls import LinfBall
from convnetlab.attacks.state import AttackState
from convnetlab.data.transforms import each

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # as shares of the queries


def square(state: AttackState, steps: int) -> None:
    """Start from stripes. Recolour one random square at a time, and keep it if that helps."""
    count, channels, height, width = state.ball.centre.shape
    signs = _random_signs(state, count, channels, 1, width).expand(-1, -1, height, -1)
    pixels = _perturb(state, signs)
    logits = state.engine.logits(pixels)
    for step in range(steps):
        pixels, signs, logits = state.drop_fooled(pixels, logits, signs, logits)
        if not len(state):
            break
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, step / steps) * height * width
        side = max(1, min(round(sqrt(area)), height, width))
        rows, columns = (_random_span(state, length, side) for length in (height, width))
        inside = rows[:, None, :, None] * columns[:, None, None, :]
        new_signs = signs.lerp(_random_signs(state, len(state), channels, 1, 1), inside)
        candidates = _perturb(state, new_signs)
        new_logits = state.engine.logits(candidates)
        better = state.margin(new_logits) > state.margin(logits)
        signs = signs.lerp(new_signs, each(better.float()))
        pixels, logits = _perturb(state, signs), new_logits.where(better[:, None], logits)
    state.finish(pixels)


def _perturb(state: AttackState, signs: Tensor) -> Tensor:
    """Add a change of norm ε, spread evenly. Under L2, the paper also moves it between places."""
    ball = state.ball
    size = ball.eps if isinstance(ball, LinfBall) else ball.eps / sqrt(signs[0].numel())
    return ball.centre.add(signs, alpha=size).clamp_(0, 1)


def _random_signs(state: AttackState, *shape: int) -> Tensor:
    return 2.0 * torch.randint(2, shape, generator=state.generator, device=state.rows.device) - 1


def _random_span(state: AttackState, length: int, side: int) -> Tensor:
    """Draw a mask for each image, with ones at `side` consecutive positions."""
    device = state.rows.device
    starts = torch.randint(
        length - side + 1, (len(state), 1), generator=state.generator, device=device
    )
    offsets = torch.arange(length, device=device) - starts
    return ((offsets >= 0) & (offsets < side)).float()

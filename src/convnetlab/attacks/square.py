"""A random search that needs no gradient (Andriushchenko et al. 2020)."""

from bisect import bisect_left
from math import sqrt

import torch
from torch import Tensor

from convnetlab.attacks.norm_balls import LinfBall
from convnetlab.attacks.state import AttackState
from convnetlab.data.transforms import each

_FIRST_AREA = 0.8
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # as shares of the queries


def square(hunt: AttackState, steps: int) -> None:
    """Start from stripes. Recolour one random square at a time, and keep it if that helps."""
    count, channels, height, width = hunt.ball.centre.shape
    signs = _signs(hunt, count, channels, 1, width).expand(-1, -1, height, -1)
    pixels = _on_the_edge(hunt, signs)
    logits = hunt.engine.logits(pixels)
    for step in range(steps):
        pixels, signs, logits = hunt.drop_fooled(pixels, logits, signs, logits)
        if not len(hunt):
            break
        area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, step / steps) * height * width
        side = max(1, min(round(sqrt(area)), height, width))
        rows, columns = (_span(hunt, length, side) for length in (height, width))
        inside = rows[:, None, :, None] * columns[:, None, None, :]
        new_signs = signs.lerp(_signs(hunt, len(hunt), channels, 1, 1), inside)
        candidates = _on_the_edge(hunt, new_signs)
        new_logits = hunt.engine.logits(candidates)
        better = hunt.margin(new_logits) > hunt.margin(logits)
        signs = signs.lerp(new_signs, each(better.float()))
        pixels, logits = _on_the_edge(hunt, signs), new_logits.where(better[:, None], logits)
    hunt.finish(pixels)


def _on_the_edge(hunt: AttackState, signs: Tensor) -> Tensor:
    """The whole budget, spread evenly. Under L2, the paper also moves it between places."""
    ball = hunt.ball
    size = ball.eps if isinstance(ball, LinfBall) else ball.eps / sqrt(signs[0].numel())
    return ball.centre.add(signs, alpha=size).clamp_(0, 1)


def _signs(hunt: AttackState, *shape: int) -> Tensor:
    return 2.0 * torch.randint(2, shape, generator=hunt.generator, device=hunt.rows.device) - 1


def _span(hunt: AttackState, length: int, side: int) -> Tensor:
    """For each image, ones at `side` neighbouring places."""
    device = hunt.rows.device
    starts = torch.randint(
        length - side + 1, (len(hunt), 1), generator=hunt.generator, device=device
    )
    places = torch.arange(length, device=device) - starts
    return ((places >= 0) & (places < side)).float()

"""L∞ and L2 balls: the images within ε of the originals."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import sqrt
from typing import Literal, Self

import torch
from torch import Tensor

from convnetlab.models.gradients.engine import l2_norms, unit_norm
from convnetlab.utils.errors import InputError, unknown

Norm = Literal["linf", "l2"]

LEVEL = 1 / 255
_ROUNDING = 1e-3  # of a level: 8/255 in floats must still allow eight of them


def read_eps(eps: float | str, norm: str = "linf") -> float:
    """Parse and check ε, in pixel units, from a number or from text such as `8/255`."""
    if norm not in BALLS:
        raise unknown("norm", norm, BALLS)
    try:
        value = float(Fraction(eps.replace(" ", "")) if isinstance(eps, str) else eps)
    except (ValueError, TypeError, ZeroDivisionError):
        raise InputError(
            f"Cannot read ε = {eps!r}. Give a number, or a fraction like 8/255."
        ) from None
    if not 0 <= value < torch.inf:
        raise InputError(f"ε must be zero or more, not {eps}.")
    if norm == "linf" and value >= 1:
        raise InputError(
            f"ε is in pixel units of 0 to 1, so {value:g} is too much. Try {value:g}/255."
        )
    if 0 < value < LEVEL * (1 - _ROUNDING):
        raise InputError(
            f"ε = {value:g} is too small to change an 8-bit image. The least is 1/255."
        )
    return value


@dataclass(frozen=True)
class Ball:
    """The images within `eps` of each image of the batch `centre`."""

    centre: Tensor
    eps: float

    def take(self, rows: Tensor) -> Self:
        return replace(self, centre=self.centre[rows])

    def project(self, pixels: Tensor) -> Tensor:
        """Project the pixels into the ball and into [0, 1]."""
        raise NotImplementedError

    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the direction of steepest ascent, of length 1 in this norm."""
        raise NotImplementedError

    def random_point(self, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def to_8_bits(self, pixels: Tensor) -> Tensor:
        """Round to a nearby 8-bit image that is still within the ball."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise an error if ε is too large or too small for these images."""

    def _noise(self, generator: torch.Generator) -> Tensor:
        return self.centre.new_empty(self.centre.shape).uniform_(-1, 1, generator=generator)


class LinfBall(Ball):
    def project(self, pixels: Tensor) -> Tensor:
        return (pixels - self.centre).clamp_(-self.eps, self.eps).add_(self.centre).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def random_point(self, generator: torch.Generator) -> Tensor:
        return self.centre.add(self._noise(generator), alpha=self.eps).clamp_(0, 1)

    def to_8_bits(self, pixels: Tensor) -> Tensor:
        levels, radius = self.centre * 255, self.eps * 255 + _ROUNDING
        return (pixels * 255).round_().clamp_(
            (levels - radius).ceil_(), (levels + radius).floor_()
        ) / 255


class L2Ball(Ball):
    def project(self, pixels: Tensor) -> Tensor:
        change = pixels.clamp(0, 1) - self.centre
        return self.centre + change * (self.eps / l2_norms(change)).clamp(max=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit_norm(gradient)

    def random_point(self, generator: torch.Generator) -> Tensor:
        return self.project(self.centre + self.eps / 2 * self.steepest(self._noise(generator)))

    def to_8_bits(self, pixels: Tensor) -> Tensor:
        """Round the largest multiple of the change that is still within ε once rounded."""
        change = pixels - self.centre

        def rounded(scale: Tensor) -> Tensor:
            return ((self.centre + scale * change).clamp_(0, 1) * 255).round_() / 255

        scale = torch.zeros_like(l2_norms(change))
        for halving in range(14):
            larger = scale + 4 / 2**halving
            scale = larger.where(l2_norms(rounded(larger) - self.centre) <= self.eps, scale)
        return rounded(scale)

    def check(self) -> None:
        if self.eps > sqrt(self.centre[0].numel()):
            raise InputError(
                f"ε is in pixel units of 0 to 1, so {self.eps:g} allows any image at all."
            )
        rounding = l2_norms((self.centre * 255).round() / 255 - self.centre).max().item()
        if rounding > self.eps:
            raise InputError(
                f"ε = {self.eps:g} is too small for 8 bits: merely rounding these images moves "
                f"them by {rounding:.3g}. Round them first, or raise ε."
            )


BALLS: dict[str, type[Ball]] = {"linf": LinfBall, "l2": L2Ball}

"""The levels of `--effort`: how much work a search may do, and when it has done enough."""

from typing import NamedTuple

from convnetlab.data.decoding.bulk import DEFAULT_SIDE
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import unknown

_GPU_FACTOR = 20
_FULL_FROM = 1.7  # times `few_errors`, the error from which the whole allowance is given


class Effort(NamedTuple):
    """One level. Work is counted in multiply-adds, so that a busy machine changes no choice."""

    least_work: float
    """What may be spent after the first guess, however cheap that was."""
    times_first_guess: float
    patience: int
    """How many backbones in a row may add nothing before the rest are passed over."""
    few_errors: float
    """The search ends once the held-out error is below this with confidence."""
    largest_side: int = DEFAULT_SIDE
    """At which files are read."""
    is_thorough: bool = False
    """Whether the costly candidates join in: large backbones and more pixels."""

    def allowance(self, first_guess: float, error: float, hardware: Hardware) -> float:
        """Compute the work that may follow a first guess: less, if that leaves few errors."""
        work = max(self.least_work, self.times_first_guess * first_guess)
        work *= min(1, error / (_FULL_FROM * self.few_errors))
        return work * (_GPU_FACTOR if self.is_thorough and hardware.device.type != "cpu" else 1)


QUICK = Effort(least_work=0, times_first_guess=0, patience=0, few_errors=1)
EFFORTS = {
    "quick": QUICK,
    "normal": Effort(least_work=11e12, times_first_guess=2.5, patience=1, few_errors=0.06),
    "best": Effort(45e12, 6, patience=3, few_errors=0.015, largest_side=320, is_thorough=True),
}


def effort_named(name: str) -> Effort:
    if name not in EFFORTS:
        raise unknown("effort", name, EFFORTS)
    return EFFORTS[name]

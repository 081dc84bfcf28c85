"""A user's own module."""

from collections.abc import Callable

from torch import Tensor, nn

from convnetlab.models.modules import copy_of
from convnetlab.models.nets.base import Architecture
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size

CustomModel = nn.Module | Callable[[], nn.Module]
"""A module, or a function that makes one. It maps pixels in [0, 1] to logits."""


class Custom(Architecture):
    """The architecture of a user's own module, which takes images at their own size."""

    def natural_size(self, size: Size) -> Size:
        return size


class CustomNet(nn.Module):
    """A wrapper of a copy of the user's module. Inputs are made contiguous, as `view` needs."""

    def __init__(self, model: CustomModel | None) -> None:
        super().__init__()
        if model is None:
            raise InputError(
                "This model is a module of your own, whose code a run does not hold. "
                "Give it from Python, as in convnetlab.load(path, model=MyNet())."
            )
        self.module = copy_of(model) if isinstance(model, nn.Module) else model()
        if not isinstance(self.module, nn.Module):
            raise InputError("A function given as the model must return an nn.Module.")
        self.module.cpu().float()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.module(pixels.flatten().view(pixels.shape))

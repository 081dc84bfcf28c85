"""Stochastic diagonal Levenberg-Marquardt (LeCun et al. 1998)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from convnetlab.tasks.base import Task

_IMAGES_PER_GRADIENT = 8


def gauss_newton_diagonal(
    task: Task,
    forward: Callable[[Tensor], Tensor],
    parameters: Sequence[Tensor],
    images: Tensor,
    generator: torch.Generator,
) -> list[Tensor]:
    """Estimate, without bias, the Gauss-Newton diagonal of the mean loss over `images`.

    With labels drawn from the model's own probabilities, an image's squared gradient has the
    diagonal as its mean. Those gradients are independent and have zero mean, so the square of
    their sum over a group of images serves as well as the sum of their squares.
    """
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for group in images.tensor_split(max(1, len(images) // _IMAGES_PER_GRADIENT)):
        loss = task.sampled_loss(forward(group), generator)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total.addcmul_(gradient, gradient, value=1 / len(images))
    return totals


class LevenbergOptimizer(torch.optim.Optimizer):
    """SGD in which weight k has the rate lr / (damping + hₖ), where hₖ is its curvature."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], lr: float, damping: float, samples: int
    ) -> None:
        super().__init__(parameters, {"lr": lr, "damping": damping})
        self.samples = samples

    def estimate_curvature(
        self,
        task: Task,
        forward: Callable[[Tensor], Tensor],
        images: Tensor,
        generator: torch.Generator,
    ) -> None:
        """Estimate each weight's curvature on these images, for the steps that follow."""
        [group] = self.param_groups
        diagonals = gauss_newton_diagonal(task, forward, group["params"], images, generator)
        for parameter, diagonal in zip(group["params"], diagonals, strict=True):
            divisor = self.state[parameter].setdefault("divisor", diagonal)
            torch.add(diagonal, group["damping"], out=divisor)  # a CUDA graph reads it in place

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                divisor = self.state[parameter]["divisor"]
                parameter.sub_(parameter.grad / divisor * group["lr"])

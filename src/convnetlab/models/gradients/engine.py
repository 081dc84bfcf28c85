"""The engine that computes gradients with respect to the pixels, and helpers for using them."""

from collections.abc import Callable
from math import sqrt

import torch
from torch import Tensor, nn

from convnetlab.models.classifier import Classifier
from convnetlab.models.inference import optimised_copy
from convnetlab.models.modules import copy_of
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.utils.device import Hardware, repeatable
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import as_float, channels_last, size_of

Objective = Callable[[Tensor, Tensor], Tensor]
"""From logits and one row of classes for each image, to one number for each image."""


class GradientEngine:
    """A private, frozen copy of a model, laid out for speed. The model itself is never touched."""

    @repeatable()
    def __init__(
        self, model: nn.Module, pixels: Tensor, *, bf16: bool = False, fold: bool = True
    ) -> None:
        """Copy the model, for batches like `pixels`. `bf16` applies if the hardware has it."""
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
        self.device = next((tensor.device for tensor in model.parameters()), pixels.device)
        self.hardware = Hardware.on(self.device) if bf16 else Hardware(self.device, bf16=False)
        size = model.working_size if isinstance(model, Classifier) else size_of(pixels)
        self.batch_size = self.hardware.batch_size(size)
        self._unoptimised = copy_of(model, frozen=True)
        example = pixels[:1].to(self.device)
        logits = _checked_logits(self._unoptimised, example)
        positions = tuple(map(str, range(logits.shape[1])))
        self.task = model.task if isinstance(model, Classifier) else SingleLabel(positions)
        fast = optimised_copy(self._unoptimised, example, logits, self.hardware, fold=fold)
        self.model = self._unoptimised if fast is None else fast
        self.layout = _contiguous_copy if fast is None else channels_last

    @torch.no_grad()
    @repeatable()
    def logits(self, pixels: Tensor) -> Tensor:
        """Compute the logits on the optimised copy, which may round otherwise than `predict`."""
        return torch.cat([self._forward(batch) for batch in pixels.split(self.batch_size)])

    @repeatable()
    def gradient(
        self, pixels: Tensor, objective: Objective, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the logits and the gradient of each image's objective, zero where none flows."""
        logits, gradients = list[Tensor](), list[Tensor]()
        batches = zip(pixels.split(self.batch_size), classes.split(self.batch_size), strict=True)
        for batch, batch_classes in batches:
            inputs = batch.detach().requires_grad_()
            with torch.enable_grad():
                outputs = self._forward(inputs)
                total = objective(outputs, batch_classes).sum()
            logits.append(outputs.detach())
            if total.requires_grad:
                gradients += torch.autograd.grad(total, inputs)
            else:
                gradients.append(torch.zeros_like(batch))
        return torch.cat(logits), torch.cat(gradients)

    @torch.no_grad()
    @repeatable()
    def predict_logits(self, pixels: Tensor) -> Tensor:
        """Compute the logits as `predict` does or, if the model is no Classifier, in fp32."""
        if isinstance(self._unoptimised, Classifier):
            return self._unoptimised.predictor().logits(pixels).to(self.device)
        batches = as_float(pixels).split(self.batch_size)
        return torch.cat([self._unoptimised(self.layout(batch.clone())) for batch in batches])

    def _forward(self, batch: Tensor) -> Tensor:
        count = len(batch)
        # Each new batch size has the CPU's kernels compiled anew, and attacks go through many.
        if padding := -count % max(1, self.batch_size // 16):
            batch = torch.cat([batch, batch[:1].detach().expand(padding, -1, -1, -1)])
        with self.hardware.autocast():
            return self.model(self.layout(batch))[:count].float()


def class_score(logits: Tensor, classes: Tensor) -> Tensor:
    """Pick each image's logit for its entry in `classes`."""
    return logits.gather(1, classes[:, None])[:, 0]


def l2_norms(images: Tensor) -> Tensor:
    """Compute each image's L2 norm, (N, 1, 1, 1), kept above zero."""
    return images.square().sum((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)


def unit_norm(gradient: Tensor) -> Tensor:
    """Scale each image's gradient to an L2 norm of 1, even if its squares would underflow."""
    scaled = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)
    return scaled / l2_norms(scaled)


def step_along(pixels: Tensor, direction: Tensor, step_size: float) -> Tensor:
    """Step so that the root mean square change of a pixel is `step_size`, and clip to [0, 1].

    Gradients vary a millionfold between models, so no one learning rate would serve.
    """
    blocked = ((pixels <= 0) & (direction < 0)) | ((pixels >= 1) & (direction > 0))
    length = step_size * sqrt(pixels[0].numel())
    return (pixels + length * unit_norm(direction.masked_fill(blocked, 0))).clamp(0, 1)


def _contiguous_copy(pixels: Tensor) -> Tensor:
    return pixels.flatten().view(pixels.shape).clone()


def _checked_logits(model: nn.Module, example: Tensor) -> Tensor:
    try:
        logits = model(_contiguous_copy(example))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The model fails on pixels of {tuple(example.shape)}: {error}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            "The model must return logits of shape (N, classes), for 2 or more classes."
        )
    return logits

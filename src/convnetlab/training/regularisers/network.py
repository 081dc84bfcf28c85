"""Regularisers that act on the net's weights and activations."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from convnetlab.training.regularisers.base import Regulariser, RegulariserContext
from convnetlab.utils.settings import Probability, when_true


class Penalty(Regulariser):
    """l1 · Σ|w| + (l2 / 2) · Σw², over the weights but not the biases or normalisation layers."""

    l1: Annotated[NonNegativeFloat, when_true(1e-4)] = 0
    l2: Annotated[NonNegativeFloat, when_true(1e-3)] = 0

    @property
    def active(self) -> bool:
        return self.l1 > 0 or self.l2 > 0

    def penalty(self, context: RegulariserContext) -> Tensor | float:
        weights = context.weights()
        absolute = sum(weight.abs().sum() for weight in weights if self.l1)
        squared = sum(weight.square().sum() for weight in weights if self.l2)
        return self.l1 * absolute + self.l2 / 2 * squared


class WeightNoise(Regulariser):
    weight_noise: Annotated[NonNegativeFloat, when_true(1e-3)] = 0
    """The standard deviation."""
    weight_noise_mode: Literal["update", "forward"] = "update"
    """`update` adds it for good after each update; `forward` only while the gradient is taken."""

    @property
    def active(self) -> bool:
        return self.weight_noise > 0

    @contextmanager
    def during_step(self, context: RegulariserContext) -> Iterator[None]:
        if self.weight_noise_mode == "update":
            yield
            return
        clean = [(weight.detach(), weight.detach().clone()) for weight in context.weights()]
        self._add_noise(context)
        try:
            yield
        finally:
            for weight, values in clean:
                weight.copy_(values)

    def after_update(self, context: RegulariserContext) -> None:
        if self.weight_noise_mode == "update":
            self._add_noise(context)

    @torch.no_grad()
    def _add_noise(self, context: RegulariserContext) -> None:
        for weight in context.weights():
            weight.add_(context.normal_like(weight), alpha=self.weight_noise)


class Dropout(Regulariser):
    """Dropout by forward hooks, so it suits any module. Its settings are drop probabilities."""

    dropout: Annotated[Probability, when_true(0.5)] = 0
    """After each hidden dense layer or, in a net without one, in front of the output layer."""
    conv_dropout: Annotated[Probability, when_true(0.1)] = 0
    """After each convolution stage."""

    @property
    def active(self) -> bool:
        return self.dropout > 0 or self.conv_dropout > 0

    @contextmanager
    def during_step(self, context: RegulariserContext) -> Iterator[None]:
        dense = [layer for layer in context.net.modules() if isinstance(layer, nn.Linear)]
        convolutions = [layer for layer in context.net.modules() if isinstance(layer, nn.Conv2d)]
        sites: list[tuple[Sequence[nn.Module], float]] = [
            (dense[1:] or dense, self.dropout),
            ([*convolutions, *dense[:1]][1:], self.conv_dropout),
        ]
        with ExitStack() as hooks:
            for layers, probability in sites:
                hook = partial(_drop_input, probability, context.generator)
                for layer in layers if probability else ():
                    hooks.enter_context(layer.register_forward_pre_hook(hook))
            yield


def drop(values: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    """Apply inverted dropout: scale up what is kept, so that the mean stays."""
    kept = torch.empty_like(values).bernoulli_(1 - probability, generator=generator)
    return values * kept / (1 - probability)


def _drop_input(
    probability: float, generator: torch.Generator, layer: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    on_tokens = isinstance(layer, nn.Linear) and inputs[0].ndim > 2  # inside a transformer
    return inputs[0] if on_tokens else drop(inputs[0], probability, generator)

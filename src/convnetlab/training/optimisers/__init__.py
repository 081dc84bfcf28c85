"""The optimisers that a recipe can name. Their fields are its settings."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from convnetlab.models.modules import trainable, trainable_weights
from convnetlab.training.optimisers.levenberg import LevenbergOptimizer
from convnetlab.training.optimisers.muon import MuonOptimizer
from convnetlab.utils.device import Hardware
from convnetlab.utils.settings import Probability, Settings


class Optimiser(Settings):
    """The settings of an optimiser, from which `build` makes PyTorch's."""

    def build(self, net: nn.Module, hardware: Hardware) -> torch.optim.Optimizer:
        raise NotImplementedError


class SGD(Optimiser):
    lr: PositiveFloat = 0.05
    momentum: Probability = 0.9
    nesterov: bool = True
    weight_decay: NonNegativeFloat = 0

    def build(self, net: nn.Module, hardware: Hardware) -> torch.optim.Optimizer:
        groups = _decay_weights_only(net, self.weight_decay)
        nesterov = self.nesterov and self.momentum > 0
        fused = hardware.device.type == "cuda"  # only that form reads its rate on the device
        optimiser = torch.optim.SGD(
            groups, self.lr, self.momentum, nesterov=nesterov, foreach=not fused, fused=fused
        )
        for parameter in trainable(net) if self.momentum else ():
            # The fused form fails on a parameter whose first gradient comes later than the others'.
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimiser


class AdamW(Optimiser):
    lr: PositiveFloat = 0.002
    momentum: Probability = 0.9
    weight_decay: NonNegativeFloat = 0

    def build(self, net: nn.Module, hardware: Hardware) -> torch.optim.Optimizer:
        groups = _decay_weights_only(net, self.weight_decay)
        return torch.optim.AdamW(groups, self.lr, (self.momentum, 0.999), fused=True)


class Muon(Optimiser):
    """Muon for the hidden layers' weights, and Nesterov SGD for the output layer and the biases."""

    lr: PositiveFloat = 0.02
    momentum: Probability = 0.9
    weight_decay: NonNegativeFloat = 0
    fixed_norm: bool = False
    """Rescale the hidden weights at each step. This suits nets with batch normalisation."""
    head_lr: PositiveFloat = 0.02
    bias_lr: PositiveFloat = 0.02
    bias_decay: NonNegativeFloat = 0

    def build(self, net: nn.Module, hardware: Hardware) -> torch.optim.Optimizer:
        weights, others = (group["params"] for group in _decay_weights_only(net, 0))
        hidden = {"lr": self.lr, "momentum": self.momentum, "fixed_norm": self.fixed_norm}
        groups = [
            {
                "params": weights[:-1],
                "weight_decay": self.weight_decay,
                "orthogonal": True,
                **hidden,
            },
            {"params": weights[-1:], "weight_decay": self.weight_decay, "lr": self.head_lr},
            {"params": others, "weight_decay": self.bias_decay, "lr": self.bias_lr},
        ]
        precision = torch.bfloat16 if hardware.bf16 else torch.float32
        return MuonOptimizer(({"momentum": 0.85, **group} for group in groups), precision)


class LevenbergMarquardt(Optimiser):
    lr: PositiveFloat = 0.005
    damping: PositiveFloat = 0.02
    curvature_samples: PositiveInt = 256
    """The images on which the curvature is estimated at the start of each epoch."""

    def build(self, net: nn.Module, hardware: Hardware) -> torch.optim.Optimizer:
        return LevenbergOptimizer(trainable(net), self.lr, self.damping, self.curvature_samples)


OPTIMISERS: dict[str, type[Optimiser]] = {
    "sgd": SGD,
    "adamw": AdamW,
    "muon": Muon,
    "lm": LevenbergMarquardt,
}


def _decay_weights_only(net: nn.Module, decay: float) -> list[dict[str, Any]]:
    weights = trainable_weights(net)
    known = set(weights)
    others = [parameter for parameter in trainable(net) if parameter not in known]
    return [{"params": weights, "weight_decay": decay}, {"params": others, "weight_decay": 0}]

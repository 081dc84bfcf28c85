"""Weights in the layout and precision in which they are used.

PyTorch converts and reorders them at every call, and gives fp32 matrix products to a library that
runs at half speed on AMD's CPUs. Dense layers use the oneDNN operators that its compiler emits.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from convnetlab.utils.device import Hardware


def pack_weights(model: nn.Module, hardware: Hardware) -> None:
    """Convert weights in place to the precision and layout that the hardware computes in.

    Subclasses of `Linear`, such as the fp32 output layer, stay as they are.
    """
    has_onednn = hardware.device.type == "cpu" and "AVX" in torch.backends.cpu.get_cpu_capability()
    for layer in model.modules():
        if hardware.bf16 and (isinstance(layer, nn.Conv2d) or type(layer) is nn.Linear):
            layer.bfloat16()
        if has_onednn and type(layer) is nn.Linear:
            vars(layer)["forward"] = _PackedLinear(layer.weight, layer.bias)
    if has_onednn and hardware.bf16:
        unfuse_attention(model)


def unfuse_attention(model: nn.Module) -> None:
    """Turn off timm's fused attention: on a CPU it forgoes bf16, and plain products are faster."""
    for layer in model.modules():
        if hasattr(layer, "fused_attn"):
            vars(layer)["fused_attn"] = False


class _PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._packed, self._packed_for = weight, 0

    def __call__(self, inputs: Tensor) -> Tensor:
        return _PackedLinearFunction.apply(inputs.to(self.weight.dtype), self)

    def run(self, inputs: Tensor) -> Tensor:
        if (rows := inputs.shape[:-1].numel()) != self._packed_for:  # which decides the layout
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, rows)
            self._packed_for = rows
        outputs = torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed, self.bias, "none", [], ""
        )
        return outputs.detach()  # as a view, it could not be changed in place

    @cached_property
    def transposed(self) -> "_PackedLinear":
        return _PackedLinear(self.weight.T.contiguous(), None)


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: _PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.run(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed.run(upstream), None

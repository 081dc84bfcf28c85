"""A faster form of a first convolution with stride 2.

Its gradient has only three channels, which fill a fifth of a CPU's vector. Stacking each 2×2 block
of pixels into twelve channels gives the same values from a convolution with stride 1.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab.utils.pixels import channels_last


def restack_stem(model: nn.Module) -> None:
    """Replace a stride-2 first convolution by its stride-1 form, in place, if there is one."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Conv2d and layer.in_channels <= 3 and layer.stride == (2, 2):
            is_plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            if is_plain and isinstance(layer.padding, tuple):
                model.set_submodule(name, _Restacked(layer, layer.padding))


class _Restacked(nn.Module):
    def __init__(self, layer: nn.Conv2d, padding: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel, self.padding = layer.kernel_size, padding
        even = F.pad(layer.weight, (0, self.kernel[1] % 2, 0, self.kernel[0] % 2))
        weight = channels_last(F.pixel_unshuffle(even, 2))
        self.convolution = nn.Conv2d(1, 1, 1, device="meta")  # so that no random numbers are drawn
        self.convolution.weight = nn.Parameter(weight, requires_grad=False)
        self.convolution.bias = layer.bias

    def forward(self, pixels: Tensor) -> Tensor:
        margins: list[int] = []
        for side, kernel, padding in zip(pixels.shape[2:], self.kernel, self.padding, strict=True):
            covered = (side + 2 * padding - kernel) // 2 * 2 + kernel + kernel % 2
            margins[:0] = padding, covered - side - padding
        return self.convolution(channels_last(F.pixel_unshuffle(F.pad(pixels, margins), 2)))

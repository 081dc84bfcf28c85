"""A convolution by way of the Fourier transform, for large kernels on small maps.

Sixteen maps of 14×14 and 512 kernels of 7×7 take under half the multiply-adds this way.
"""

from functools import cache

import torch
from torch import Tensor, nn

from convnetlab.utils.pixels import Size, size_of


class SpectralConv2d(nn.Conv2d):
    """A `Conv2d` that goes through the Fourier transform where that is faster."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.training and maps.is_cpu and self._saves_work(size_of(maps)):
            return correlate(maps, self.weight, self.bias)
        return super().forward(maps)

    def _saves_work(self, size: Size) -> bool:
        """Compare the multiply-adds for one output map, with a margin for the extra passes."""
        if self.padding != (0, 0) or self.groups != 1 or self.out_channels < 8 * self.in_channels:
            return False
        kernel = size_of(self.weight)
        outputs = (size[0] - kernel[0] + 1) * (size[1] - kernel[1] + 1)
        spectral = 2 * size[0] * (size[1] // 2 + 1) * (2 * self.in_channels + outputs)
        return 2 * spectral < outputs * self.weight[0].numel()


def correlate(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `conv2d` without padding by matrix products, which unlike `torch.fft` run in bf16."""
    (count, channels), width = maps.shape[:2], len(weight)
    size, kernel = size_of(maps), size_of(weight)
    map_dft, kernel_dft, inverse = _transforms(size, kernel, weight.dtype)
    real, imaginary = (map_dft @ _as_matrix(maps)).view(-1, 2, count, channels).unbind(1)
    filters = (kernel_dft @ _as_matrix(weight.transpose(0, 1))).view(-1, 2 * channels, width)
    # At each frequency, a complex product with the filters' conjugate, in real numbers.
    left = torch.cat([torch.cat([real, imaginary], 2), torch.cat([imaginary, -real], 2)], 1)
    spectrum = (left @ filters).view(-1, count * width)
    values = (inverse @ spectrum).view(size[0] - kernel[0] + 1, -1, count, width)
    return (values if bias is None else values + bias.to(values.dtype)).permute(2, 3, 0, 1)


def _as_matrix(maps: Tensor) -> Tensor:
    """Reshape (A, B, H, W) to (H·W, A·B)."""
    return maps.permute(2, 3, 0, 1).reshape(maps.shape[2] * maps.shape[3], -1)


@cache
def _transforms(size: Size, kernel: Size, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Build the Fourier transforms as real matrices, by applying them to unit impulses."""

    def forward(shape: Size) -> Tensor:
        impulses = torch.eye(shape[0] * shape[1], dtype=torch.float64).view(-1, *shape)
        return torch.view_as_real(torch.fft.rfft2(impulses, size)).flatten(1).T

    map_dft = forward(size)
    impulses = torch.eye(len(map_dft), dtype=torch.float64).view(len(map_dft), size[0], -1, 2)
    waves = torch.fft.irfft2(torch.view_as_complex(impulses), size)
    inverse = waves[:, : size[0] - kernel[0] + 1, : size[1] - kernel[1] + 1].flatten(1).T
    return tuple(matrix.to(dtype).contiguous() for matrix in (map_dft, forward(kernel), inverse))

"""Bringing a decoded image to the size of a format."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from convnetlab.data.image_format import CentreCrop, ImageFormat
from convnetlab.utils.pixels import resize, size_of

_MOST_ELONGATED = 50


def resized(image: Image.Image, image_format: ImageFormat | None) -> NDArray[Any]:
    """Return an image's values (H, W, bands), resized to the format if one is given."""
    if image_format is None or (
        image.size[::-1] == image_format.size and not image_format.centre_crop
    ):
        return np.atleast_3d(np.asarray(image))
    size, method = (image_format.width, image_format.height), Image.Resampling.BILINEAR
    if image_format.centre_crop:
        image = _centre_of(image, image_format, image_format.centre_crop)
    elif image_format.resize == "crop":
        image = ImageOps.fit(image, size, method)
    elif image_format.resize == "pad":
        grey = Image.new("L", (1, 1), image_format.background)
        fill: Any = 0 if image.mode == "F" else grey.convert(image.mode).getpixel((0, 0))
        image = ImageOps.pad(image, size, method, color=fill)
    elif image.width * image.height > 36 * size[0] * size[1]:
        image = image.resize(size, method, reducing_gap=3)  # which first averages whole blocks
    else:  # PyTorch has the same filter, and is four times as fast
        values = torch.from_numpy(np.atleast_3d(np.array(image)))[None].movedim(3, 1)
        return resize(values, image_format.size).movedim(1, 3).contiguous().numpy()[0]
    return np.atleast_3d(np.asarray(image))


def centre_cropped(pixels: Tensor, image_format: ImageFormat) -> Tensor:
    """Apply the format's `centre_crop` to float pixels (N, C, H, W), as reading a file does."""
    crop = image_format.centre_crop
    assert crop
    (height, width), (top, left) = image_format.placement(size_of(pixels))
    pixels = F.interpolate(pixels, (height, width), mode=crop.interpolation, antialias=True)
    margins = -left, left + image_format.width - width, -top, top + image_format.height - height
    return F.pad(pixels.clamp(0, 1), margins)  # negative margins crop


def _centre_of(image: Image.Image, image_format: ImageFormat, crop: CentreCrop) -> Image.Image:
    longest = _MOST_ELONGATED * min(image.size)
    if image_format.resize == "crop" and max(image.size) > longest:  # it would grow huge
        image = ImageOps.fit(image, (min(image.width, longest), min(image.height, longest)))
    (height, width), (top, left) = image_format.placement((image.height, image.width))
    scaled = image.resize((width, height), Image.Resampling[crop.interpolation.upper()])
    return scaled.crop((left, top, left + image_format.width, top + image_format.height))

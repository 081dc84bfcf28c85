"""Transparent images: laying them over a background, and finding one on which they show."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convnetlab.data.decoding.outliers import most_outliers

BACKGROUNDS = (255, 0, 128)
"""Grey levels, in order of preference."""

HiddenOn = tuple[bool, ...]
"""For each of the backgrounds, whether an image is lost on it."""
NEVER_HIDDEN = (False,) * len(BACKGROUNDS)

_LEAST_CONTRAST = 32
_MOST_COVER = 0.95  # an image that is more opaque than this brings its own background


def flattened(image: Image.Image, background: int) -> tuple[Image.Image, HiddenOn]:
    """Composite the image over a grey level. Also return the backgrounds that would hide it."""
    if not image.has_transparency_data:
        return image, NEVER_HIDDEN
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    if image.getchannel("A").getextrema()[0] == 255:
        return image, NEVER_HIDDEN
    backdrop = Image.new("RGBA", image.size, (background,) * 3)
    return Image.alpha_composite(backdrop, image), hidden_on(image)


def hidden_on(image: Image.Image) -> HiddenOn:
    """Mark the backgrounds from which most of an RGBA image's drawing does not stand out."""
    alpha, levels = image.getchannel("A"), np.arange(256)
    if np.average(levels, weights=alpha.histogram()) > _MOST_COVER * 255:
        return NEVER_HIDDEN
    ink = np.array(image.convert("L").histogram(alpha))
    return tuple(
        bool(2 * ink[abs(levels - level) < _LEAST_CONTRAST].sum() > ink.sum())
        for level in BACKGROUNDS
    )


def choose_background(hidden: NDArray[np.bool_]) -> int:
    """Choose the first background that hides next to no image, or else the one hiding fewest."""
    return BACKGROUNDS[int(hidden.sum(0).clip(min=most_outliers(len(hidden))).argmin())]

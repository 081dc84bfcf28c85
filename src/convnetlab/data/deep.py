"""The values of image files that have more than 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from convnetlab.data.depth import ValueRange

_NO_DATA = -9999  # maps and scans mark missing pixels with this, or with less
_FEWEST_PIXELS_FOR_A_STRAY = 1000
_OTHER_END = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}


def deep_values(image: Image.Image) -> NDArray[Any] | None:
    """(H, W, 1 or 3) of a file that has just been opened, or None if it has only 8 bits."""
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        tags = getattr(image, "tag_v2", {})
        white_is_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return ~values if white_is_zero and values.dtype.kind == "u" else values
    tiles = getattr(image, "tile", [])
    if image.mode != "RGB" or not tiles or _raw_mode(tiles[0]) not in _OTHER_END:
        return None
    # Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps the low.
    with Image.open(getattr(image, "filename", ""), formats=[str(image.format)]) as again:
        again.tile = [_with_other_end(tile) for tile in tiles]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(again)


def cleaned(values: NDArray[Any]) -> tuple[NDArray[Any], ValueRange]:
    """Without gaps and stray pixels, which would squeeze all the others into a few grey levels."""
    if values.dtype.kind != "u" and not (valid := np.isfinite(values) & (values > _NO_DATA)).all():
        values = np.where(valid, values, values[valid].min() if valid.any() else 0)
    low, high = float(values.min()), float(values.max())
    if min(values.shape[:2]) > 1 and values.size >= _FEWEST_PIXELS_FOR_A_STRAY:
        pairs = (values[1:], values[:-1]), (values[:, 1:], values[:, :-1])
        floor = min(float(np.maximum(*pair).min()) for pair in pairs)
        ceiling = max(float(np.minimum(*pair).max()) for pair in pairs)
        if 0 < ceiling - floor < (high - low) / 8:
            low, high = floor, ceiling
            values = values.clip(*np.array([low, high], values.dtype))
    return values, (low, high)


def _raw_mode(tile: Any) -> object:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _with_other_end(tile: Any) -> Any:
    mode = _OTHER_END[str(_raw_mode(tile))]
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

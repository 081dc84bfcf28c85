"""The values of image files that have more than 8 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from convnetlab.data.decoding.value_range import SENSOR_WHITES, ValueRange

_NO_DATA = -9999  # maps and scans mark missing pixels with this, or with less
_FEWEST_PIXELS_FOR_A_STRAY = 1000
_FEWEST_LEVELS = 64


class HighDepthImage(NamedTuple):
    """The pixel values of an image of more than 8 bits."""

    values: NDArray[Any]
    """(H, W, 1 or 3)."""
    alpha: NDArray[np.float32] | None = None
    """(H, W, 1) from 0 to 1, if some of it is transparent."""


def read_high_depth(image: Image.Image, *, whole: bool) -> HighDepthImage | None:
    """Read the values of a file that has just been opened, or return None if it has only 8 bits.

    Without `whole`, only grey and plain RGB are read at high depth.
    """
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        white_is_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return HighDepthImage(~values if white_is_zero and values.dtype.kind == "u" else values)
    tiles = getattr(image, "tile", [])
    if image.mode not in {"RGB", "RGBA"} or not tiles:
        return None
    layout = str(_raw_mode(tiles[0]))
    if not (whole or layout.startswith("RGB;16")):
        return None
    is_ppm = tiles[0].codec_name == "ppm" and tiles[0].args[-1] == 65535
    is_png = image.format == "PNG" and ";16" in layout
    if not (is_png or is_ppm or 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ())):
        return None
    bands = _sixteen_bits(image, layout, whole=whole)
    if image.mode == "RGB":
        return HighDepthImage(bands)
    values, alpha = bands[..., :-1], bands[..., -1:]
    opaque = alpha.max() if alpha.max() in SENSOR_WHITES else 65535
    if alpha.min() == opaque:
        return HighDepthImage(values)
    share = alpha.astype(np.float32) / np.float32(opaque)
    if tags.get(TiffImagePlugin.EXTRASAMPLES) == (1,):  # the colours are multiplied by alpha
        values = (values / share.clip(min=1e-6)).clip(max=65535).astype(np.uint16)
    return HighDepthImage(values, share)


def _sixteen_bits(image: Any, layout: str, *, whole: bool) -> NDArray[Any]:
    """Read 16-bit colour by decoding in both byte orders, since Pillow keeps only one byte."""
    if layout == "LA;16B":
        return read_as(image, lambda _: "RGBA").view(">u2").astype(np.uint16)

    def byte(order: str) -> NDArray[np.uint8]:
        return read_as(image, lambda mode: f"{mode.partition(';')[0].upper()};16{order}")

    tags = getattr(image, "tag_v2", None)
    by_libtiff = image.tile[0].codec_name == "libtiff"  # which gives the machine's own order
    high, low = "LB" if by_libtiff or (tags and tags.prefix == TiffImagePlugin.II) else "BL"
    upper = byte(high)
    in_planes = tags and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    if whole and by_libtiff and in_planes and upper[..., :3].max() < _FEWEST_LEVELS:
        # Here Pillow gives the high byte whatever it is told.
        raise ValueError(
            "its 16-bit colours lie in compressed planes, whose low bits cannot be read. "
            "Save it uncompressed, or with interleaved bands"
        )
    return upper.astype(np.uint16) << 8 | byte(low)


def read_as(image: Any, raw_mode: Callable[[str], str]) -> NDArray[np.uint8]:
    """Decode an image that is not loaded yet, as if its bytes had another layout."""

    def changed(tile: Any) -> Any:
        mode = raw_mode(str(_raw_mode(tile)))
        if tile.codec_name == "ppm":
            return tile._replace(codec_name="raw", args=mode)
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    with Image.open(image.fp, formats=[image.format]) as again:
        again.tile = [changed(tile) for tile in image.tile]
        return np.asarray(again)


def without_outliers(values: NDArray[Any]) -> tuple[NDArray[Any], ValueRange]:
    """Replace missing values and clip stray pixels. Also return the range that is left.

    Either would squeeze all the other pixels into a few grey levels.
    """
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

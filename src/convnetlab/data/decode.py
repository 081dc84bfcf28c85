"""The one decoder: an image file as a viewer shows it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pi_heif
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from convnetlab.data.deep import cleaned, deep_values
from convnetlab.data.depth import ValueRange, nominal_range, to_bytes
from convnetlab.data.imageformat import ImageFormat
from convnetlab.errors import InputError
from convnetlab.files import StrPath, as_path
from convnetlab.pixels import LUMA, resize

MAX_PIXELS = 250_000_000

# Pillow opens some formats (EPS) by running other programs, so name those it may try.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
_SUFFIXES = "jpg jpeg jpe jfif png webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif heic heif tga"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By orientation tag. Pillow's own way writes all tags anew, and fails on one that is mistyped."""

pi_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit would turn away 200-megapixel phone photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=UserWarning, message="(Possibly c|C)orrupt EXIF")


class UnreadableImageError(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class Picture:
    """A decoded image, not yet scaled to bytes if its file has more than 8 bits."""

    values: NDArray[Any]
    """(H, W, 1 or 3): uint8, or float32 for a deep image."""
    coloured: bool
    """Whether the file is, even if `values` are grey."""
    extrema: ValueRange | None = None
    """The least and greatest value of a deep image."""
    integers: bool = True
    taken: float = nan
    """When the camera took it, in seconds, if the file says."""

    def as_bytes(self, value_range: ValueRange | None) -> NDArray[np.uint8]:
        if self.extrema is None:
            return self.values
        own_range = nominal_range(*self.extrema, integers=self.integers)
        return to_bytes(self.values, value_range or own_range)


def read_image(path: StrPath) -> torch.Tensor:
    """An image file as uint8 (3, H, W): upright, with transparency over white."""
    values = decode(as_path(path)).as_bytes(None)
    return torch.tensor(values).expand(-1, -1, 3).permute(2, 0, 1).contiguous()


def decode(path: Path, image_format: ImageFormat | None = None) -> Picture:
    """Decode a file, at the format's size if one is given and otherwise at its own."""
    with _opened(path) as image:
        return replace(_convert(image, image_format), taken=_time_taken(image))


def is_readable(path: Path, image_format: ImageFormat) -> bool:
    try:
        return bool(decode(path, image_format))
    except UnreadableImageError:
        return False


def glance(path: Path) -> tuple[tuple[int, int], bool]:
    """From the header alone: the upright height and width, and whether it is in colour."""
    with _opened(path) as image:
        # A PNG would be decoded whole to look for the tag, and TIFF's own size is upright already.
        is_tagged = "exif" in image.info and image.format != "TIFF"
        on_its_side = is_tagged and image.getexif().get(ExifTags.Base.Orientation) in {5, 6, 7, 8}
        return image.size if on_its_side else image.size[::-1], _is_coloured(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if path.exists() and not path.is_file():  # a pipe would never end
            raise OSError("it is not a regular file")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        is_tiff = path.suffix.lower() in {".tif", ".tiff"}
        reason = (
            "it is not an image" + is_tiff * ", or it has 64-bit values or floating-point colour"
        )
        reason = reason if path.stat().st_size else "the file is empty"
        raise UnreadableImageError(path, reason) from None
    except FileNotFoundError:
        raise UnreadableImageError(path, "there is no such file") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise UnreadableImageError(path, str(error).strip().rstrip(".")) from error


def _convert(image: Image.Image, image_format: ImageFormat | None) -> Picture:
    if image_format:
        side = max(image_format.size)
        image.draft(None, (side, side))  # a JPEG decodes far faster at 1/2, 1/4 or 1/8 size
    coloured, profile, values = (
        _is_coloured(image),
        image.info.get("icc_profile"),
        deep_values(image),
    )
    image.load()  # which turns a TIFF upright, and drops its tag
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    wants_grey = not coloured or bool(image_format and image_format.channels == 1)
    if values is None:
        flat = _fitted(_opaque(image, image_format), turn, image_format)
        flat = _in_srgb(flat, profile) if profile and coloured else flat
        mode = "L" if wants_grey else "RGB"
        return Picture(
            np.atleast_3d(np.asarray(flat if flat.mode == mode else flat.convert(mode))), coloured
        )

    integers = values.dtype.kind != "f"
    values, extrema = cleaned(values)
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(values, 2, 0))
    values = np.dstack([np.asarray(_fitted(plane, turn, image_format)) for plane in planes])
    if coloured and wants_grey:
        values = values @ np.array(LUMA, np.float32)[:, None]
    return Picture(values, coloured, extrema, integers)


def _time_taken(image: Image.Image) -> float:
    text = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
    with suppress(ValueError, TypeError):  # the tag is missing, blank or mistyped
        return datetime.strptime(text, "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()  # type: ignore[arg-type]
    return nan


def _is_coloured(image: Image.Image) -> bool:
    return not image.mode.startswith(("I", "F")) and image.mode not in {"1", "L", "LA"}


def _opaque(image: Image.Image, image_format: ImageFormat | None) -> Image.Image:
    """8-bit grey, RGB or CMYK."""
    if image.has_transparency_data:
        level = image_format.background if image_format else 255
        backdrop = Image.new("RGBA", image.size, (level, level, level))
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    keeps_mode = image.mode in {"L", "RGB"} or (
        image.mode == "CMYK" and "icc_profile" in image.info
    )
    return image if keeps_mode else image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform_to_srgb(profile, image.mode)
    return transform.point(image) if transform else image


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a damaged profile, which a viewer ignores too."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in (source.profile.profile_description or "").lower():
            target, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # by threads
            return ImageCms.buildTransform(source, target, mode, "RGB", flags=shared)
    return None


def _fitted(
    image: Image.Image, turn: Image.Transpose | None, image_format: ImageFormat | None
) -> Image.Image:
    image = image if turn is None else image.transpose(turn)
    if image_format is None or image.size == image_format.size[::-1]:
        return image
    return _resize(image, image_format)


def _resize(image: Image.Image, image_format: ImageFormat) -> Image.Image:
    size, method = (image_format.width, image_format.height), Image.Resampling.BILINEAR
    if image_format.resize == "crop":
        return ImageOps.fit(image, size, method)
    if image_format.resize == "pad":
        grey = Image.new("L", (1, 1), image_format.background)
        fill: Any = 0 if image.mode == "F" else grey.convert(image.mode).getpixel((0, 0))
        return ImageOps.pad(image, size, method, color=fill)
    if image.width * image.height > 36 * size[0] * size[1]:
        return image.resize(size, method, reducing_gap=3)  # which first averages whole blocks
    # PyTorch has the same filter, and is four times as fast.
    values = torch.from_numpy(np.atleast_3d(np.array(image)))[None].movedim(3, 1)
    small = resize(values, image_format.size).movedim(1, 3).contiguous()
    return Image.frombytes(image.mode, size, small.numpy().data)

"""Decoding one image file to the pixels that a viewer would show."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from math import nan
from pathlib import Path
from stat import S_ISREG
from typing import Any

import numpy as np
import pillow_heif
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from convnetlab.data.decoding import tiff
from convnetlab.data.decoding.colour_profiles import in_srgb
from convnetlab.data.decoding.high_depth import HighDepthImage, read_high_depth, without_outliers
from convnetlab.data.decoding.resizing import resized
from convnetlab.data.decoding.transparency import NEVER_HIDDEN, HiddenOn, flattened, hidden_on
from convnetlab.data.decoding.value_range import ValueRange, nominal_range, to_bytes
from convnetlab.data.image_format import ImageFormat
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.pixels import LUMA

DICOM_REASON = "it is a DICOM file, which cannot be read. Convert it to 16-bit PNG or TIFF"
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

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit would turn away 200-megapixel phone photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=UserWarning, message="(Possibly c|C)orrupt EXIF")


class UnreadableImageError(InputError):
    """An image file cannot be decoded. `reason` says why."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}.")
        self.reason = reason


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, not yet scaled to bytes if its file has more than 8 bits."""

    values: NDArray[Any]
    """(H, W, 1 or 3): uint8, or float32 for a high-depth image."""
    coloured: bool
    """Whether the file is in colour, even if `values` are grey."""
    extrema: ValueRange | None = None
    """The least and greatest value of a high-depth image."""
    integers: bool = True
    taken: float = nan
    """When the camera took it, in seconds, if the file says."""
    hidden: HiddenOn = NEVER_HIDDEN
    """The backgrounds on which a transparent image does not show."""
    alpha: NDArray[np.float32] | None = None
    """A high-depth image's alpha, background and colour profile wait until it is scaled."""
    background: int = 255
    profile: bytes | None = None

    def as_bytes(self, value_range: ValueRange | None) -> NDArray[np.uint8]:
        """Return uint8 pixels. High-depth values are scaled by `value_range`, or by their own."""
        if self.extrema is None:
            return self.values
        own_range = nominal_range(*self.extrema, integers=self.integers)
        pixels = to_bytes(self.values, value_range or own_range)
        if self.profile and pixels.shape[2] == 3:
            pixels = np.asarray(in_srgb(Image.fromarray(pixels), self.profile))
        if self.alpha is None:
            return pixels
        return to_bytes(self.alpha * pixels + (1 - self.alpha) * self.background, (0, 255))


def read_image(path: StrPath) -> torch.Tensor:
    """Read an image file as uint8 (3, H, W): upright, with transparency over white."""
    values = decode(as_path(path)).as_bytes(None)
    return torch.tensor(values).expand(-1, -1, 3).permute(2, 0, 1).contiguous()


def decode(path: Path, image_format: ImageFormat | None = None) -> DecodedImage:
    """Decode a file, at the format's size if one is given and otherwise at its own."""
    with opened(path) as image:
        return convert(image, image_format)


def is_readable(path: Path, image_format: ImageFormat) -> bool:
    try:
        return bool(decode(path, image_format))
    except UnreadableImageError:
        return False


def read_header(path: Path) -> tuple[tuple[int, int], bool]:
    """Read the upright height and width, and whether it is in colour, from the header alone."""
    with opened(path) as image:
        # A PNG would be decoded whole to look for the tag, and TIFF's own size is upright already.
        is_tagged = "exif" in image.info and image.format != "TIFF"
        on_its_side = is_tagged and image.getexif().get(ExifTags.Base.Orientation) in {5, 6, 7, 8}
        return image.size if on_its_side else image.size[::-1], _is_coloured(image)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open an image file. Whatever goes wrong with it is raised as `UnreadableImageError`."""
    try:
        if not S_ISREG(path.stat().st_mode):  # a pipe would never end
            raise OSError("it is not a regular file")
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, _why_unidentified(path)) from None
    except FileNotFoundError:
        raise UnreadableImageError(path, "there is no such file") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise UnreadableImageError(path, str(error).strip().rstrip(".")) from error


def _why_unidentified(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(132)
        if start[128:] == b"DICM":
            return DICOM_REASON
        return tiff.why_unsupported(file) or (
            "it is not an image" if start else "the file is empty"
        )


def convert(image: Image.Image, image_format: ImageFormat | None) -> DecodedImage:
    """Decode an open image, at the format's size if one is given."""
    if image_format and not image_format.centre_crop and image.format in {"JPEG", "MPO"}:
        side = max(image_format.size)
        image.draft(None, (side, side))  # a JPEG decodes far faster at 1/2, 1/4 or 1/8 size
    whole = not image_format or image_format.whole_files
    if whole and isinstance(image, TiffImageFile) and image.tile:
        tiff.check_tiff(image)
    taken = _time_taken(image)
    high_depth = read_high_depth(image, whole=whole)
    image.load()  # which turns a TIFF upright, and drops its tag
    if whole and image.format == "TIFF" and image.mode in {"RGBA", "LA"}:
        alpha = (
            high_depth.alpha if high_depth else np.asarray(image.getchannel("A")) / np.float32(255)
        )
        if alpha is not None:
            tiff.check_alpha(alpha, len(image.getbands()))
    if high_depth:
        return _convert_high_depth(image, high_depth, image_format, taken)

    coloured, profile = _is_coloured(image), image.info.get("icc_profile")
    flat, hidden = flattened(image, image_format.background if image_format else 255)
    if flat.mode not in {"L", "RGB"} and not (flat.mode == "CMYK" and profile):
        flat = flat.convert("RGB")
    values = _orient_and_resize(flat, _orientation(image), image_format)
    mode = "RGB" if coloured and (not image_format or image_format.channels == 3) else "L"
    if flat.mode != mode or (profile and coloured):
        flat = Image.frombytes(flat.mode, values.shape[1::-1], values.data)
        flat = in_srgb(flat, profile) if profile and coloured else flat
        values = np.atleast_3d(np.asarray(flat if flat.mode == mode else flat.convert(mode)))
    return DecodedImage(values, coloured, taken=taken, hidden=hidden)


def _convert_high_depth(
    image: Image.Image, high_depth: HighDepthImage, image_format: ImageFormat | None, taken: float
) -> DecodedImage:
    orientation = _orientation(image)

    def resize_bands(bands: NDArray[Any]) -> NDArray[Any]:
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(bands, 2, 0))
        return np.dstack([_orient_and_resize(plane, orientation, image_format) for plane in planes])

    values, extrema = without_outliers(high_depth.values)
    coloured, alpha = values.shape[2] == 3, None
    if high_depth.alpha is None:
        values = resize_bands(values)
    else:  # weighted, so that what is transparent does not bleed into the edges
        alpha = resize_bands(high_depth.alpha).clip(0, 1)
        values = resize_bands(values * high_depth.alpha) / alpha.clip(min=1e-6)
    if coloured and image_format and image_format.channels == 1:
        values = values @ np.array(LUMA, np.float32)[:, None]
    return DecodedImage(
        values,
        coloured,
        extrema,
        integers=high_depth.values.dtype.kind != "f",
        taken=taken,
        hidden=NEVER_HIDDEN if alpha is None else hidden_on(image),
        alpha=alpha,
        background=image_format.background if image_format else 255,
        profile=image.info.get("icc_profile"),
    )


def _time_taken(image: Image.Image) -> float:
    if "exif" in image.info or image.format == "TIFF":
        with suppress(Exception):  # the tag is missing or blank, or the tags are damaged
            text = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
            return datetime.fromisoformat(f"{text[:19].replace(':', '-', 2)}Z").timestamp()
    return nan


def _is_coloured(image: Image.Image) -> bool:
    return not image.mode.startswith(("I", "F")) and image.mode not in {"1", "L", "LA"}


def _orientation(image: Image.Image) -> Image.Transpose | None:
    return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _orient_and_resize(
    image: Image.Image, orientation: Image.Transpose | None, image_format: ImageFormat | None
) -> NDArray[Any]:
    return resized(image if orientation is None else image.transpose(orientation), image_format)

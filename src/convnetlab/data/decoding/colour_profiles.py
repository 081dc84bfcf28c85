"""Converting images with a colour profile to sRGB."""

import io
from contextlib import suppress
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_ROUNDING = 3  # levels by which the makers' versions of sRGB differ


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an image from its ICC profile to sRGB."""
    transform = _transform_to_srgb(profile, image.mode)
    return transform.point(image) if transform else image


@lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform, or None for sRGB and for a damaged profile, which viewers ignore."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # by threads
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=shared)
        # The name alone is no proof: Android's Display P3 has "sRGB Transfer" in it.
        named_srgb = "srgb" in (source.profile.profile_description or "").lower()
        if not (named_srgb and mode == "RGB" and _keeps_colours(transform)):
            return transform
    return None


def _keeps_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.array([list(product(range(32, 256, 48), repeat=3))], np.uint8)
    converted = np.asarray(transform.point(Image.fromarray(colours)), int)
    return bool(np.abs(converted - colours).max() <= _ROUNDING)

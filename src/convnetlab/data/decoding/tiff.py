"""Checks for TIFF files with extra bands or pages, which Pillow reads only in part."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import TiffImagePlugin as Tiff

from convnetlab.data.decoding.high_depth import read_as

_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}  # by photometric interpretation; the others have one
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101
_MOST_PAGES = 1000
_REMEDY = "Save the one or three that matter as a grey or RGB image"

Tags = Tiff.ImageFileDirectory_v2


def check_tiff(image: Tiff.TiffImageFile) -> None:
    """Raise if a band or a page of a file that has just been opened would be lost."""
    tags = image.tag_v2
    extra = _bands(tags) - _colour_bands(tags)
    if extra > image.has_transparency_data and not _has_only_padding(image):
        raise ValueError(too_many_bands(_bands(tags)))
    if image.is_animated and image.fp and (count := _count_pages(image.fp, tags)) > 1:
        raise ValueError(
            f"it has {count}{'+' * (count >= _MOST_PAGES)} pages, and the later ones would be "
            f"lost. {_REMEDY}, or give each page a file"
        )


def check_alpha(alpha: np.ndarray, bands: int) -> None:
    """Raise if alpha, from 0 to 1, holds measurements: writers call any extra band alpha."""
    if np.mean((alpha == 0) | (alpha == 1)) < 0.1:
        raise ValueError(too_many_bands(bands))


def too_many_bands(count: int) -> str:
    """Word the reason for refusing a file with `count` bands."""
    return f"it has {count} bands, and only grey and colour images can be used. {_REMEDY}"


def why_unsupported(file: IO[bytes]) -> str | None:
    """Explain why Pillow cannot open this TIFF, or return None if it is no valid TIFF."""
    with suppress(Exception):  # it is no TIFF, or its tags are damaged
        tags = next(_pages(file))
        if _bands(tags) > _colour_bands(tags):
            return too_many_bands(_bands(tags))
        kind = "floating-point" if 3 in tags.get(Tiff.SAMPLEFORMAT, ()) else "integer"
        colour = "colour" if _bands(tags) > 1 else "grey"
        return (
            f"it is a TIFF of {max(tags[Tiff.BITSPERSAMPLE])}-bit {kind} {colour}, in a form that "
            "cannot be read. Save it with 8 or 16 bits"
        )
    return None


def _bands(tags: Tags) -> int:
    return int(tags.get(Tiff.SAMPLESPERPIXEL, 1))


def _colour_bands(tags: Tags) -> int:
    return _COLOUR_BANDS.get(tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, 0), 1)


def _has_only_padding(image: Tiff.TiffImageFile) -> bool:
    """Test whether the image is RGB with an unused fourth byte."""
    if any(tile.args[0] != "RGBX" for tile in image.tile):  # type: ignore[index]
        return False
    fourth = read_as(image, lambda _: "XBGR")[..., 0]
    return bool((fourth == 255).all() or not fourth.any())


def _count_pages(file: IO[bytes], first: Tags) -> int:
    """Count the pages, except previews, masks and the smaller levels of a pyramid."""

    def area(tags: Any) -> int:
        return int(tags.get(Tiff.IMAGEWIDTH, 0) * tags.get(Tiff.IMAGELENGTH, 0))

    return 1 + sum(
        not tags.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK and 2 * area(tags) > area(first)
        for tags in islice(_pages(file), 1, _MOST_PAGES)
    )


def _pages(file: IO[bytes]) -> Iterator[Tags]:
    file.seek(0)
    header = file.read(8)
    if header[2] == 43:  # BigTIFF
        header += file.read(8)
    offset, seen = Tags(header).next, {0}
    while offset not in seen:
        seen.add(offset)
        file.seek(offset)
        tags = Tags(header)
        tags.load(file)
        yield tags
        offset = tags.next

"""`predict`: labels for files, Pillow images and arrays."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from convnetlab.data.decoding.arrays import array_to_bytes
from convnetlab.data.decoding.bulk import decode_all
from convnetlab.data.decoding.decode import convert
from convnetlab.data.image_set import ImageSet
from convnetlab.data.readers.arrays import as_image_array
from convnetlab.data.readers.folders import images_and_others
from convnetlab.models.classifier import Classifier
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.files import StrPath, as_path, is_path
from convnetlab.utils.progress import ProgressCallback, track
from convnetlab.utils.terminal import show_bars
from convnetlab.workflows.load import Model, as_classifier

logger = logging.getLogger(__name__)

_MOST_BANDS = 8
_PIXELS_AT_ONCE = 2**25  # files are read in chunks, so that memory does not grow with them


def predict(
    model: Model, images: Any, *, device: str = "auto", progress: ProgressCallback = show_bars
) -> list[dict[str, Any]]:
    """Predict a label for each image, as dicts with `path`, `label` and `confidence`.

    `images` is a file, a folder, a Pillow image, a list of any one of these, or an array. The
    `path` of an image that is no file is its position. A loaded model stays on its own device.
    """
    classifier = as_classifier(model, device)
    predictor, rows = classifier.predictor(progress), []
    for names, pixels in _named_chunks(classifier, images, progress):
        answers = classifier.task.decode(predictor.predict(pixels))
        rows += [{"path": str(name), **answer} for name, answer in zip(names, answers, strict=True)]
    return rows


def read_images(
    model: Classifier, places: Iterable[StrPath], progress: ProgressCallback = show_bars
) -> tuple[list[Path], Tensor]:
    """Read the files at or below these places, just as `predict` does. Also return their paths."""
    readable, images = zip(*_file_chunks(model, places, progress), strict=True)
    return [path for chunk in readable for path in chunk], torch.cat(images)


def _named_chunks(
    model: Classifier, images: Any, progress: ProgressCallback
) -> Iterable[tuple[Sequence[object], Tensor]]:
    """Turn any kind of input into uint8 pixels, with a path or a position for each image."""
    if is_path(images) or isinstance(images, Image.Image):
        images = [images]
    elif isinstance(images, ImageSet):
        images = images.images
    if isinstance(images, Iterable) and not hasattr(images, "shape"):
        images = list(images)
        if all(map(is_path, images)):
            return _file_chunks(model, images, progress)
        if all(isinstance(image, Image.Image) for image in images):
            return [(range(len(images)), _from_pillow(model, images))]
    if hasattr(images, "ndim") and _is_one_image(model, images):
        images = images[None]
    pixels, _ = array_to_bytes(as_image_array(images), model.format.value_range, adapt=False)
    return [(range(len(pixels)), pixels)]


def _file_chunks(
    model: Classifier, places: Iterable[StrPath], progress: ProgressCallback
) -> Iterator[tuple[list[Path], Tensor]]:
    """Decode files. An unreadable one is an error if it was named, and is else left out."""
    paths, named = _find_images(places)
    size = max(1, _PIXELS_AT_ONCE // max(prod(model.input_size), len(model.classes)))
    skipped: list[str] = []
    with track(progress if len(paths) > size else None, "Images", len(paths)) as advance:
        for start in range(0, len(paths), size):
            files = paths[start : start + size]
            decoded = decode_all(files, model.format, progress=progress)
            for row, reason in decoded.unreadable.items():
                if files[row] in named:
                    raise InputError(f"Cannot read {files[row]}: {reason}.")
                skipped.append(f"{files[row]} ({reason})")
            readable = [path for row, path in enumerate(files) if row not in decoded.unreadable]
            yield readable, decoded.images
            advance(len(files))
    if len(skipped) == len(paths):
        raise InputError(f"None of the images can be read: {some(skipped)}.")
    if skipped:
        logger.warning(f"Left out {len(skipped)} of the files: {some(skipped)}.")


def _find_images(places: Iterable[StrPath]) -> tuple[list[Path], set[Path]]:
    """List the files at or below these places, and those of them that were named themselves."""
    paths, named = [], set()
    for place in map(as_path, places):
        if not place.exists():
            raise InputError(f"There is no file or folder {place}.")
        if not place.is_dir():
            paths.append(place)
            named.add(place)
            continue
        found, others = images_and_others(place)
        reasons = some([f"{path} ({reason})" for path, reason in others.items()])
        if not found:
            raise InputError(f"There are no images in {place}{f', only {reasons}' * bool(others)}.")
        if others:
            logger.warning(f"Passed over {len(others):,} of the files: {reasons}.")
        paths += found
    if not paths:
        raise InputError("Give at least one image or folder.")
    return paths, named


def _from_pillow(model: Classifier, images: Sequence[Image.Image]) -> Tensor:
    """Convert images of any mode and size, as their files would be read."""
    shape, value_range = (*model.input_size, model.format.channels), model.format.value_range
    # Decoding would shrink a JPEG in place, if the caller has not loaded it yet.
    safe = (image.copy() if image.format in {"JPEG", "MPO"} else image for image in images)
    arrays = (convert(image, model.format).as_bytes(value_range) for image in safe)
    pixels = np.stack([np.broadcast_to(array, shape) for array in arrays])
    return torch.from_numpy(pixels).movedim(3, 1)


def _is_one_image(model: Classifier, images: Any) -> bool:
    if images.ndim != 3:
        return images.ndim == 2
    if images.shape[2] in range(2, _MOST_BANDS) and images.shape[2] not in {3, model.format.width}:
        raise InputError(
            f"An array of {tuple(images.shape)} looks like one image with {images.shape[2]} bands, "
            "and a model takes 1 or 3. For transparency, give a Pillow image or the file."
        )
    if len(images) == 3 and model.format.channels == 1 and (images[0] != images[1]).any():
        raise InputError(
            "An array of (3, H, W) could be one colour image or three grey ones. "
            "Give it as (1, 3, H, W) or as (3, 1, H, W)."
        )
    return images.shape[0] in {1, 3} or images.shape[2] in {1, 3}

"""Using a model on new images."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from convnetlab import progress
from convnetlab.classifier import Classifier
from convnetlab.data.arrays import array_to_bytes, as_image_array
from convnetlab.data.bulk import decode_all
from convnetlab.data.decode import IMAGE_SUFFIXES, convert
from convnetlab.data.folders import images_and_others
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.labels import label_positions
from convnetlab.data.loading import load_for_scoring
from convnetlab.data.seen import Seen
from convnetlab.data.sources import Columns, Source
from convnetlab.errors import InputError, some
from convnetlab.files import StrPath, as_path
from convnetlab.metrics import Metrics, score_with_leaks
from convnetlab.pixels import size_of

_MOST_BANDS = 8
_PIXELS_AT_ONCE = 2**25  # files are read in portions, so that memory does not grow with them


class Prediction(TypedDict):
    path: str
    """For an array, the image's position in it."""
    label: str
    confidence: float


def predict_files(model: Classifier, places: Iterable[StrPath]) -> list[Prediction]:
    predictions: list[Prediction] = []
    for paths, images in _portions(model, *find_images(places)):
        predictions += _predictions(model, images, [str(path) for path in paths])
    return predictions


def read_images(
    model: Classifier, paths: list[Path], named: set[Path]
) -> tuple[list[Path], Tensor]:
    """The readable files and their pixels, just as `predict` reads them."""
    readable, images = zip(*_portions(model, paths, named), strict=True)
    return [path for portion in readable for path in portion], torch.cat(images)


def _portions(
    model: Classifier, paths: list[Path], named: set[Path]
) -> Iterator[tuple[list[Path], Tensor]]:
    """A file that cannot be read is an error if named itself, and left out if found in a folder."""
    portion = max(1, _PIXELS_AT_ONCE // max(prod(model.input_size), len(model.classes)))
    skipped: list[str] = []
    with progress.bar("Images" if len(paths) > portion else "", len(paths)) as advance:
        for start in range(0, len(paths), portion):
            files = paths[start : start + portion]
            decoded = decode_all(files, model.format)
            for row, reason in decoded.unreadable.items():
                if files[row] in named:
                    raise InputError(f"Cannot read {files[row]}: {reason}.")
                skipped.append(f"{files[row]} ({reason})")
            yield (
                [path for row, path in enumerate(files) if row not in decoded.unreadable],
                decoded.images,
            )
            advance(len(files))
    if len(skipped) == len(paths):
        raise InputError(f"None of the images can be read: {some(skipped)}.")
    if skipped:
        progress.warn(f"Left out {len(skipped)} of the files: {some(skipped)}.")


def predict_array(model: Classifier, images: Any) -> list[Prediction]:
    if hasattr(images, "ndim") and _is_one_image(model, images):
        images = images[None]
    pixels, _ = array_to_bytes(as_image_array(images), model.format.value_range, adapt=False)
    return _predictions(model, pixels, [str(row) for row in range(len(pixels))])


def predict_pictures(model: Classifier, pictures: Sequence[Image.Image]) -> list[Prediction]:
    """Read Pillow's images, of any mode and size, as their files would be read."""
    shape, value_range = (*model.input_size, model.format.channels), model.format.value_range
    arrays = (convert(_safe(picture), model.format).as_bytes(value_range) for picture in pictures)
    pixels = torch.from_numpy(np.stack([np.broadcast_to(array, shape) for array in arrays]))
    return _predictions(model, pixels.movedim(3, 1), [str(row) for row in range(len(pixels))])


def _safe(picture: Image.Image) -> Image.Image:
    """Copy a JPEG, which decoding would shrink if the caller has not loaded it yet."""
    return picture.copy() if picture.format in {"JPEG", "MPO"} else picture


def find_images(places: Iterable[StrPath]) -> tuple[list[Path], set[Path]]:
    """The files at or below these places, and those of them that were named themselves."""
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
            progress.warn(f"Passed over {len(others):,} of the files: {reasons}.")
        paths += found
    if not paths:
        raise InputError("Give at least one image or folder.")
    return paths, named


def evaluate_on(
    model: Classifier, data: Source | Splits, columns: Columns, group_by: str | None
) -> Metrics:
    images, leaks = _images_to_score(model, data, columns, group_by)
    probabilities = model.probabilities(images.images)
    return score_with_leaks(probabilities, images.labels, model.classes, images.group_ids, leaks)


def _images_to_score(
    model: Classifier, data: Source | Splits, columns: Columns, group_by: str | None
) -> tuple[ImageSet, Tensor]:
    """The data's own test split or else its images that are new to the model, and their leaks."""
    if isinstance(data, Splits | ImageSet):
        if group_by is not None:
            raise InputError("This data is loaded already. Give group_by to load_data.")
        _check_read_alike(model, data)
        given, is_test_split = data.test if isinstance(data, Splits) else data, True
        labels = label_positions([given.classes[n] for n in given.labels.tolist()], model.classes)
        images = ImageSet(given.images, labels, model.classes, given.names)
        images.with_ids(**given.id_columns())
    else:
        images, is_test_split = load_for_scoring(
            data, model.classes, model.format, columns, group_by
        )
    seen = model.seen or Seen()
    leaks = seen.recognises(images, model.format.channels)
    # If no image is new, those that the model has not learned from are still the fairer test.
    left_out = seen.holds(images, model.format.channels) if leaks.all() else leaks
    if not is_test_split and left_out.any() and not left_out.all():
        progress.say(
            f"Leaving out {int(left_out.sum()):,} images that helped to make the model, "
            "or that share a picture or a group with those."
        )
        images, leaks = images.take(~left_out), leaks[~left_out]
    if group_by is None and not (columns or {}).get("group"):
        images.with_ids(group_ids=seen.groups_of(images))
    return images, leaks


def images_to_attack(
    model: Classifier, place: str, columns: Columns, group_by: str | None
) -> ImageSet:
    """As `evaluate` would choose them; or one file, with the model's answer as its label."""
    path = as_path(place)
    if path.suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        return _images_to_score(model, place, columns, group_by)[0]
    _, image = read_images(model, [path], {path})
    return ImageSet(image, model.logits(image).argmax(1), model.classes, (path.name,))


def _check_read_alike(model: Classifier, data: Splits | ImageSet) -> None:
    """Images that were read in another way could not be told from the model's training images."""
    if isinstance(data, Splits):
        alike = data.format == model.format.model_copy(update={"channels": data.format.channels})
    else:
        alike = size_of(data.images) == model.input_size
    if not alike and model.seen is not None:
        raise InputError(
            "These images were loaded at another size or scale than the model's own. Give their "
            "folder, file or arrays instead, and they are read as the model reads them."
        )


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


def _predictions(model: Classifier, images: Tensor, names: list[str]) -> list[Prediction]:
    confidences, labels = model.probabilities(images).max(1)
    return [
        Prediction(path=name, label=model.classes[label], confidence=confidence)
        for name, label, confidence in zip(
            names, labels.tolist(), confidences.tolist(), strict=True
        )
    ]

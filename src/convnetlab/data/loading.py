"""Read, decode, label and split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch

from convnetlab.data.arrays import array_to_bytes
from convnetlab.data.bulk import choose_format, decode_all
from convnetlab.data.imageset import SPLITS, ImageFormat, ImageSet, Resize, Splits
from convnetlab.data.listing import Example, Listing, in_natural_order
from convnetlab.data.sources import Columns, Source, read_source, source_name
from convnetlab.data.splitting import assign_splits, given_splits
from convnetlab.errors import InputError, some, unknown
from convnetlab.pixels import resize as stretch
from convnetlab.progress import warn


def load_data(
    source: Source | Splits,
    *,
    image_size: int | None = None,
    resize: Resize = "stretch",
    split_seed: int = 0,
    columns: Columns = None,
) -> Splits:
    """Read labelled images and split them into training, validation and test sets.

    `source` is a folder, a table of labels, an array file, a data set's name, a pair
    (images, labels) or a dict of arrays. Files are decoded to squares of `image_size` by the
    `resize` method. `columns` names a table's columns, as in `{"label": "Kind"}`.
    """
    if isinstance(source, Splits):
        if (image_size, resize, split_seed, columns) != (None, "stretch", 0, None):
            raise InputError(
                "This data is loaded already. To read it another way, give its source."
            )
        return source
    if resize not in get_args(Resize):
        raise unknown("way to resize", resize, get_args(Resize))
    if image_size is not None and image_size < 1:
        raise InputError(f"The image size must be at least 1, not {image_size}.")
    listing = read_source(source, columns)
    _find_classes(listing.examples, listing.classes)  # refuse before the slow decoding
    if isinstance(listing.images, np.ndarray):
        if resize != "stretch":
            raise InputError(f"Resizing by '{resize}' applies to image files, not to arrays.")
        wanted = ImageFormat(height=image_size, width=image_size) if image_size else None
    else:
        wanted = choose_format(listing.images, image_size, resize)
    loaded = _load(listing, wanted, adapt=True)
    everything = loaded.labelled(_find_classes(loaded.examples, listing.classes))
    splits = assign_splits(everything, loaded.examples, split_seed)
    train, val, test = (everything.take(torch.from_numpy(splits == split)) for split in SPLITS)
    _check_coverage(train, test)
    _check_groups(loaded.examples, splits.tolist())
    return Splits(train, val, test, loaded.format, source_name(source), loaded.skipped)


def load_for_scoring(
    source: Source, classes: tuple[str, ...], image_format: ImageFormat, columns: Columns
) -> tuple[ImageSet, bool]:
    """The source's own test set, or all of it if it has none; and whether it has one."""
    listing = read_source(source, columns, classes)
    rows = np.flatnonzero(given_splits(listing.examples) == "test").tolist()
    if len(rows):
        images = listing.images
        kept = images[rows] if isinstance(images, np.ndarray) else [images[row] for row in rows]
        listing = Listing([listing.examples[row] for row in rows], kept, skipped=listing.skipped)
    return _load(listing, image_format, adapt=False).labelled(classes), len(rows) > 0


def label_positions(labels: Sequence[str], classes: tuple[str, ...]) -> torch.Tensor:
    """Classes are matched by name, never by position."""
    positions = {name: position for position, name in enumerate(classes)}
    if strangers := set(labels) - positions.keys():
        stranger = min(strangers)
        raise InputError(
            f"The model was not trained on this class. {unknown('class', stranger, classes)}"
        )
    return torch.tensor([positions[label] for label in labels], dtype=torch.int64)


@dataclass(frozen=True)
class _Loaded:
    images: torch.Tensor
    examples: Sequence[Example]
    format: ImageFormat
    skipped: dict[str, str]

    def labelled(self, classes: tuple[str, ...]) -> ImageSet:
        labels = label_positions([example.label for example in self.examples], classes)
        return ImageSet(self.images, labels, classes, tuple(e.name for e in self.examples))


def _load(listing: Listing, wanted: ImageFormat | None, *, adapt: bool) -> _Loaded:
    examples, skipped = listing.examples, dict(listing.skipped)
    if isinstance(listing.images, np.ndarray):
        images, value_range = array_to_bytes(
            listing.images, wanted.value_range if wanted else None, adapt=adapt
        )
        images = stretch(images, wanted.size) if wanted else images
        shape = dict(zip(("channels", "height", "width"), images.shape[1:], strict=True))
        image_format = ImageFormat.model_validate({**shape, "value_range": value_range})
    else:
        assert wanted
        decoded = decode_all(listing.images, wanted, adapt=adapt)
        images, image_format = decoded.images, decoded.format
        skipped |= {examples[row].name: reason for row, reason in decoded.unreadable.items()}
        examples = [e for row, e in enumerate(examples) if row not in decoded.unreadable]
    reasons = some([f"{name} ({reason})" for name, reason in skipped.items()])
    if not examples:
        raise InputError(f"None of the images can be read: {reasons}.")
    if skipped:
        warn(f"Left out {len(skipped)} of the files: {reasons}.")
    return _Loaded(images, examples, image_format, skipped)


def _find_classes(examples: Sequence[Example], order: Sequence[str]) -> tuple[str, ...]:
    present = {example.label for example in examples}
    if len(present) < 2:
        raise InputError(
            f"The data has only one class, '{some(list(present))}'. A classifier needs two or more."
        )
    spellings: dict[str, str] = {}
    for name in sorted(present):
        # Single letters are exempt: in character recognition, A and a are two classes.
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"The classes '{other}' and '{name}' differ only in case. "
                "Spell them alike, or rename one if they are different classes."
            )
    ordered = [name for name in dict.fromkeys(order) if name in present]
    return (*ordered, *in_natural_order(present.difference(ordered)))


def _check_coverage(train: ImageSet, test: ImageSet) -> None:
    def classes_missing_from(images: ImageSet) -> list[str]:
        counts = zip(images.classes, images.class_counts(), strict=True)
        return [f"'{name}'" for name, count in counts if not count]

    if untrained := classes_missing_from(train):
        raise InputError(
            f"There are held-out images of {some(untrained)} but no training images. "
            "Add some, or check how the class is spelled in each split."
        )
    if not len(test):
        raise InputError(
            f"No image can be held out for testing: {some(classes_missing_from(test))} each have "
            "only one image, one group or copies of one picture. Add more images."
        )
    if untested := classes_missing_from(test):
        warn(f"There are no test images of {some(untested)}, so the accuracy says nothing of them.")


def _check_groups(examples: Sequence[Example], splits: Sequence[str]) -> None:
    """A split that the user gave is kept, even where it parts a group."""
    sides: dict[bool, set[str]] = {True: set(), False: set()}
    for example, split in zip(examples, splits, strict=True):
        if example.group:
            sides[split == "test"].add(example.group)
    if parted := sorted(sides[True] & sides[False]):
        warn(
            f"The given split has groups both in the test set and outside it: {some(parted)}. "
            "New groups may score lower. Without the split column, groups stay whole."
        )

"""Read, decode, label and split."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convnetlab.data.arrays import array_to_bytes
from convnetlab.data.bulk import TRAITS, Decoded, choose_format, decode_adapting, decode_all
from convnetlab.data.copies import find_copies
from convnetlab.data.imagecache import Arranged, ImageCache
from convnetlab.data.imageformat import MAX_SIDE, ImageFormat, Resize
from convnetlab.data.imageset import SPLITS, ImageSet, Splits
from convnetlab.data.labels import find_classes, label_positions
from convnetlab.data.listing import Example, Listing
from convnetlab.data.mapped import chosen_portions, collect
from convnetlab.data.sources import Columns, Source, read_source, source_name
from convnetlab.data.splitting import assign_splits, given_splits, inseparable_units
from convnetlab.errors import InputError, some, unknown
from convnetlab.files import as_path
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
    data, _ = load_unchecked(source, image_size, resize, split_seed, columns)
    _check_coverage(data.train, data.test)
    return data


def load_unchecked(
    source: Source,
    image_size: int | None = None,
    resize: Resize = "stretch",
    split_seed: int = 0,
    columns: Columns = None,
) -> tuple[Splits, Listing]:
    """As `load_data`, even if the splits are unfit to train on; and what the source lists."""
    if resize not in get_args(Resize):
        raise unknown("way to resize", resize, get_args(Resize))
    if image_size is not None and not 1 <= image_size <= MAX_SIDE:
        raise InputError(f"The image size must be from 1 to {MAX_SIDE}, not {image_size}.")
    listing = read_source(source, columns)
    find_classes(listing.examples, listing.classes)  # refuse before the slow decoding
    if isinstance(listing.images, np.ndarray):
        if resize != "stretch":
            raise InputError(f"Resizing by '{resize}' applies to image files, not to arrays.")
        wanted = ImageFormat(height=image_size, width=image_size) if image_size else None
        arranged = _arrange(listing, _from_array(listing.images, wanted, adapt=True), split_seed)
    else:
        paths, plan = listing.images, (listing.examples, listing.classes, split_seed)
        cache = ImageCache(as_path(str(source)), (image_size, resize), paths, plan)
        if cache.current:
            arranged = cache.current
        else:
            decoded = decode_adapting(paths, choose_format(paths, image_size, resize), cache.known)
            arranged = _arrange(listing, decoded, split_seed, cache)
    return _as_splits(listing, arranged, source_name(source)), listing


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
    if isinstance(listing.images, np.ndarray):
        decoded = _from_array(listing.images, image_format, adapt=False)
    else:
        decoded = decode_all(listing.images, image_format)
    examples = [listing.examples[row] for row in _readable(listing, decoded)]
    _skipped(listing, decoded)
    return _labelled(decoded.images, examples, classes), len(rows) > 0


def _from_array(array: NDArray[Any], wanted: ImageFormat | None, *, adapt: bool) -> Decoded:
    value_range, size = (wanted.value_range, wanted.size) if wanted else (None, None)
    images, value_range = array_to_bytes(array, value_range, size, adapt=adapt)
    if max(images.shape[2:]) > MAX_SIDE:
        raise InputError(f"The images have sides above {MAX_SIDE} pixels. Set --image-size.")
    shape = dict(zip(("channels", "height", "width"), images.shape[1:], strict=True))
    image_format = ImageFormat.model_validate({**shape, "value_range": value_range})
    return Decoded(images, np.zeros(len(images), TRAITS), image_format, {})


def _arrange(
    listing: Listing, decoded: Decoded, seed: int, cache: ImageCache | None = None
) -> Arranged:
    rows = _readable(listing, decoded)
    examples = [listing.examples[row] for row in rows]
    images = _labelled(decoded.images, examples, find_classes(examples, listing.classes))
    pictures = find_copies(images.images, images.fingerprints, images.labels)
    units = inseparable_units(pictures, [example.group for example in examples])
    splits = assign_splits(images.knowing(units=units), examples, seed)
    members = [torch.from_numpy(np.flatnonzero(splits == split)) for split in SPLITS]
    order = torch.cat(members)
    arranged = Arranged(
        replace(decoded, traits=decoded.traits[order.numpy()]),
        [len(part) for part in members],
        *(column[order] for column in (torch.tensor(rows), images.fingerprints, pictures, units)),
    )
    if cache and (kept := cache.keep(arranged, chosen_portions(images.images, order))):
        return kept
    pixels = collect(chosen_portions(images.images, order), len(order))
    return replace(arranged, decoded=replace(arranged.decoded, images=pixels))


def _as_splits(listing: Listing, arranged: Arranged, name: str) -> Splits:
    examples = [listing.examples[row] for row in arranged.rows.tolist()]
    whole = _labelled(arranged.decoded.images, examples, find_classes(examples, listing.classes))
    whole.knowing(
        fingerprints=arranged.fingerprints, pictures=arranged.pictures, units=arranged.units
    )
    ends = [0, *accumulate(arranged.counts)]
    train, val, test = (whole.take(slice(*bounds)) for bounds in pairwise(ends))
    _check_groups(examples[: ends[2]], examples[ends[2] :])
    skipped = _skipped(listing, arranged.decoded)
    data = Splits(train, val, test, arranged.decoded.format, name, skipped)
    vars(data)["pool"] = whole.take(slice(ends[2]))  # which spares a copy
    return data


def _labelled(images: Tensor, examples: Sequence[Example], classes: tuple[str, ...]) -> ImageSet:
    labels = label_positions([example.label for example in examples], classes)
    return ImageSet(images, labels, classes, tuple(example.name for example in examples))


def _readable(listing: Listing, decoded: Decoded) -> list[int]:
    rows = [row for row in range(len(listing.examples)) if row not in decoded.unreadable]
    if not rows:
        raise InputError(f"None of the images can be read: {_reasons(listing, decoded)[1]}.")
    return rows


def _skipped(listing: Listing, decoded: Decoded) -> dict[str, str]:
    skipped, reasons = _reasons(listing, decoded)
    if skipped:
        warn(f"Left out {len(skipped)} of the files: {reasons}.")
    return skipped


def _reasons(listing: Listing, decoded: Decoded) -> tuple[dict[str, str], str]:
    unreadable = {listing.examples[row].name: why for row, why in decoded.unreadable.items()}
    skipped = listing.skipped | unreadable
    return skipped, some([f"{name} ({reason})" for name, reason in skipped.items()])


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


def _check_groups(pool: Sequence[Example], test: Sequence[Example]) -> None:
    """A split that the user gave is kept, even where it parts a group."""
    learned, tested = ({e.group for e in examples if e.group} for examples in (pool, test))
    if parted := sorted(learned & tested):
        warn(
            f"The given split has groups both in the test set and outside it: {some(parted)}. "
            "New groups may score lower. Without the split column, groups stay whole."
        )

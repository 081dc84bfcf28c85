"""Read, decode, label and split."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from convnetlab.data.bulk import Decoded, decode_all
from convnetlab.data.decoders import (
    ArrayDecoder,
    Decoder,
    FileDecoder,
    decode_array,
    miniatures_for_scoring,
)
from convnetlab.data.grouping import Clues, Groups, find_groups
from convnetlab.data.grouping.names import groups_by_pattern
from convnetlab.data.grouping.sketches import miniatures, stored_sketch
from convnetlab.data.imagecache import Arranged, ImageCache
from convnetlab.data.imageformat import MAX_SIDE, ImageFormat, Resize
from convnetlab.data.imageset import SPLITS, ImageSet, Splits, fingerprints_of
from convnetlab.data.labels import find_classes, label_positions
from convnetlab.data.listing import Example, Listing
from convnetlab.data.mapped import chosen_portions, collect
from convnetlab.data.sources import Columns, Source, read_source, source_name
from convnetlab.data.splitting import assign_splits, given_splits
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
    group_by: str | None = None,
) -> Splits:
    """Read labelled images and split them into training, validation and test sets.

    `source` is a folder, a table of labels, an array file, a data set's name, a pair
    (images, labels) or a dict of arrays. Files are decoded to squares of `image_size` by the
    `resize` method. `columns` names a table's columns, as in `{"label": "Kind"}`. `group_by` is a
    regular expression for the part of a file's name that gives its group.
    """
    if isinstance(source, Splits):
        if (image_size, resize, split_seed, columns, group_by) != (None, "stretch", 0, None, None):
            raise InputError(
                "This data is loaded already. To read it another way, give its source."
            )
        return source
    data, _ = load_unchecked(source, image_size, resize, split_seed, columns, group_by)
    _check_coverage(data.train, data.test)
    return data


def load_unchecked(
    source: Source,
    image_size: int | None = None,
    resize: Resize = "stretch",
    split_seed: int = 0,
    columns: Columns = None,
    group_by: str | None = None,
) -> tuple[Splits, Listing]:
    """As `load_data`, even if the splits are unfit to train on; and what the source lists."""
    if resize not in get_args(Resize):
        raise unknown("way to resize", resize, get_args(Resize))
    if image_size is not None and not 1 <= image_size <= MAX_SIDE:
        raise InputError(f"The image size must be from 1 to {MAX_SIDE}, not {image_size}.")
    listing = _read(source, columns, group_by)
    find_classes(listing.examples, listing.classes)  # refuse before the slow decoding
    if isinstance(listing.images, np.ndarray):
        if resize != "stretch":
            raise InputError(f"Resizing by '{resize}' applies to image files, not to arrays.")
        arranged = _arrange(listing, ArrayDecoder(listing.images, image_size), split_seed)
    else:
        place, plan = as_path(str(source)), (listing.examples, listing.classes, split_seed)
        cache = ImageCache(place, (image_size, resize), listing.images, plan)
        decoder = FileDecoder(place, listing.images, image_size, resize, cache.known)
        arranged = cache.current or _arrange(listing, decoder, split_seed, cache)
    return _as_splits(listing, arranged, source_name(source)), listing


def load_for_scoring(
    source: Source,
    classes: tuple[str, ...],
    image_format: ImageFormat,
    columns: Columns,
    group_by: str | None,
) -> tuple[ImageSet, bool]:
    """The source's own test set, or all of it if it has none; and whether it has one."""
    listing = _read(source, columns, group_by, classes)
    rows = np.flatnonzero(given_splits(listing.examples) == "test").tolist()
    if len(rows):
        images = listing.images
        kept = images[rows] if isinstance(images, np.ndarray) else [images[row] for row in rows]
        listing = Listing([listing.examples[row] for row in rows], kept, skipped=listing.skipped)
    if isinstance(listing.images, np.ndarray):
        value_range, size = image_format.value_range, image_format.size
        decoded = decode_array(listing.images, value_range, size, adapt=False)
    else:
        decoded = decode_all(listing.images, image_format)
    examples = [listing.examples[row] for row in _readable(listing, decoded)]
    _skipped(listing, decoded)
    scored = _labelled(decoded.images, examples, classes)
    _find_groups(
        scored, listing, examples, decoded, miniatures_for_scoring(listing.images, decoded)
    )
    return scored, bool(rows)


def _read(
    source: Source, columns: Columns, group_by: str | None, classes: tuple[str, ...] = ()
) -> Listing:
    if group_by is None:
        return read_source(source, columns, classes)
    if columns and columns.get("group"):
        raise InputError("Give the groups by a column or by --group-by, not by both.")
    listing = read_source(source, {**(columns or {}), "group": ""}, classes)
    if isinstance(listing.images, np.ndarray):
        raise InputError("--group-by reads the names of files, and arrays have none.")
    groups = groups_by_pattern([example.name for example in listing.examples], group_by)
    examples = [e._replace(group=group) for e, group in zip(listing.examples, groups, strict=True)]
    return replace(listing, examples=examples)


def _find_groups(
    images: ImageSet,
    listing: Listing,
    examples: Sequence[Example],
    decoded: Decoded,
    small: Tensor | None,
) -> Groups:
    """Find copies and groups, and give the images their ids. `small` overrides their miniatures."""
    ids, times = (torch.from_numpy(decoded.traits[name].copy()) for name in ("id", "taken"))
    if decoded.fingerprints is not None:
        images.with_ids(fingerprints=decoded.fingerprints)
    if small is not None:
        images.with_ids(sketches=stored_sketch(small))
    clues = Clues(
        ids,
        images.fingerprints,
        images.labels,
        images.classes,
        miniatures(images.images) if small is None else small,
        declared=[example.group for example in examples],
        files=() if isinstance(listing.images, np.ndarray) else images.names,
        times=times,
    )
    groups = find_groups(clues)
    images.with_ids(
        ids=ids,
        duplicate_ids=groups.duplicate_ids,
        group_ids=groups.group_ids,
        subject_ids=groups.subject_ids,
    )
    return groups


def _arrange(
    listing: Listing, decoder: Decoder, seed: int, cache: ImageCache | None = None
) -> Arranged:
    """Decode, group and split. The format is provisional until the training images are known."""
    given = given_splits(listing.examples)
    if "train" not in given:
        raise InputError("The data has only held-out images. Add a training split.")
    first = decoder.decode(given == "train")
    rows = np.array(_readable(listing, first))
    examples = [listing.examples[row] for row in rows.tolist()]
    images = _labelled(first.images, examples, find_classes(examples, listing.classes))
    groups = _find_groups(images, listing, examples, first, decoder.miniatures())
    splits = assign_splits(given[rows], images.labels, groups, seed)
    decoded = decoder.decode(np.isin(np.arange(len(given)), rows[splits == "train"]))
    if decoded is not first:
        images.with_ids(fingerprints=fingerprints_of(decoded.images))

    members = [torch.from_numpy(np.flatnonzero(splits == split)) for split in SPLITS]
    order = torch.cat(members)
    arranged = Arranged(
        replace(decoded, traits=decoded.traits[order.numpy()]),
        [len(part) for part in members],
        torch.from_numpy(rows)[order],
        {name: column[order] for name, column in images.id_columns().items()},
        groups.description,
    )
    if cache and (kept := cache.keep(arranged, chosen_portions(decoded.images, order))):
        return kept
    pixels = collect(chosen_portions(decoded.images, order), len(order))
    return replace(arranged, decoded=replace(arranged.decoded, images=pixels))


def _as_splits(listing: Listing, arranged: Arranged, name: str) -> Splits:
    examples = [listing.examples[row] for row in arranged.rows.tolist()]
    whole = _labelled(arranged.decoded.images, examples, find_classes(examples, listing.classes))
    whole.with_ids(**arranged.columns)
    ends = [0, *accumulate(arranged.counts)]
    train, val, test = (whole.take(slice(*bounds)) for bounds in pairwise(ends))
    _check_groups(examples[: ends[2]], examples[ends[2] :])
    skipped = _skipped(listing, arranged.decoded)
    data = Splits(train, val, test, arranged.decoded.format, name, skipped, arranged.grouping)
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
            "Their test images count as leaks. Without a given split, groups stay whole."
        )

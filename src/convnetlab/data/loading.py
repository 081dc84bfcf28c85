"""Loading a data source: reading, decoding, labelling and splitting."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from convnetlab.data.chunked import collect, gather_chunks
from convnetlab.data.decoders import (
    ArrayDecoder,
    Decoder,
    FileDecoder,
    decode_array,
    miniatures_for_scoring,
)
from convnetlab.data.decoding.bulk import DEFAULT_SIDE, Decoded, decode_all
from convnetlab.data.grouping import GroupingInputs, Groups, find_groups
from convnetlab.data.grouping.names import groups_by_pattern
from convnetlab.data.grouping.sketches import miniatures, stored_sketch
from convnetlab.data.image_cache import ImageCache, SplitImages
from convnetlab.data.image_format import MAX_SIDE, ImageFormat, Resize
from convnetlab.data.image_set import SPLITS, ImageSet, Splits, hash_pixels
from convnetlab.data.readers.listing import Example, Listing
from convnetlab.data.readers.sources import (
    Columns,
    DataSource,
    ReadContext,
    read_source,
    source_name,
)
from convnetlab.data.splitting import assign_splits, given_splits
from convnetlab.tasks import task_for
from convnetlab.tasks.base import Task
from convnetlab.utils.deadline import NO_DEADLINE, Deadline
from convnetlab.utils.errors import InputError, some, unknown
from convnetlab.utils.files import as_path
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars

logger = logging.getLogger(__name__)


class ReadOptions(NamedTuple):
    """The options of `load_data`, which `fit`, `check` and `study` take too."""

    image_size: int | None = None
    resize: Resize = "stretch"
    split_seed: int = 0
    columns: Columns = None
    group_by: str | None = None

    @classmethod
    def split_off(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Separate keyword arguments into these options and the rest."""
        own = {key: value for key, value in keywords.items() if key in cls._fields}
        return cls(**own), {key: value for key, value in keywords.items() if key not in own}


def load_data(
    source: DataSource | Splits,
    *,
    image_size: int | None = None,
    resize: Resize = "stretch",
    split_seed: int = 0,
    columns: Columns = None,
    group_by: str | None = None,
    progress: ProgressCallback = show_bars,
) -> Splits:
    """Read labelled images and split them into training, validation and test sets.

    `source` is a folder, a table of labels, an array file, a data set's name, a pair
    (images, labels) or a dict of arrays. Files are decoded to squares of `image_size`, if
    given, by the `resize` method.
    `columns` names a table's columns, as in `{"label": "Kind"}`. `group_by` is a
    regular expression for the part of a file's name that gives its group.
    """
    options = ReadOptions(image_size, resize, split_seed, columns, group_by)
    return load_for_training(source, options, progress)


def load_for_training(
    source: DataSource | Splits,
    options: ReadOptions,
    progress: ProgressCallback,
    deadline: Deadline = NO_DEADLINE,
    largest_side: int = DEFAULT_SIDE,
) -> Splits:
    """Load splits, and refuse them if a class lacks training images or the test set is empty."""
    if isinstance(source, Splits):
        if options != ReadOptions():
            raise InputError(
                "This data is loaded already. To read it another way, give its source."
            )
        return source
    data, _ = load_unchecked(source, options, progress, deadline, largest_side)
    _check_coverage(data.train, data.test)
    return data


def load_unchecked(
    source: DataSource,
    options: ReadOptions,
    progress: ProgressCallback = None,
    deadline: Deadline = NO_DEADLINE,
    largest_side: int = DEFAULT_SIDE,
) -> tuple[Splits, Listing]:
    """Load splits even if they are unfit to train on. Also return what the source lists."""
    image_size, resize, split_seed, columns, group_by = options
    if resize not in get_args(Resize):
        raise unknown("way to resize", resize, get_args(Resize))
    if image_size is not None and not 1 <= image_size <= MAX_SIDE:
        raise InputError(f"The image size must be from 1 to {MAX_SIDE}, not {image_size}.")
    listing = _read(source, ReadContext(columns, progress=progress), group_by)
    _find_task(listing.examples, listing)  # refuse before the slow decoding
    if isinstance(listing.images, np.ndarray):
        if resize != "stretch":
            raise InputError(f"Resizing by '{resize}' applies to image files, not to arrays.")
        split_images = _decode_and_split(
            listing, ArrayDecoder(listing.images, image_size), split_seed
        )
    else:
        place, plan = as_path(str(source)), (listing.examples, listing.classes, split_seed)
        cache = ImageCache(place, (image_size, resize, largest_side), listing.images, plan)
        decoder = FileDecoder(
            place,
            listing.images,
            image_size,
            resize,
            largest_side,
            cache.reusable,
            progress,
            deadline,
        )
        split_images = cache.current or _decode_and_split(listing, decoder, split_seed, cache)
    return _as_splits(listing, split_images, source_name(source)), listing


def load_for_scoring(
    source: DataSource,
    task: Task,
    image_format: ImageFormat,
    columns: Columns,
    group_by: str | None,
    progress: ProgressCallback,
) -> tuple[ImageSet, bool]:
    """Load the source's test set, or all of it if it has none. Also return whether it has one."""
    listing = _read(source, ReadContext(columns, task.classes, progress), group_by)
    rows = np.flatnonzero(given_splits(listing.examples) == "test").tolist()
    if len(rows):
        images = listing.images
        subset = images[rows] if isinstance(images, np.ndarray) else [images[row] for row in rows]
        listing = Listing([listing.examples[row] for row in rows], subset, skipped=listing.skipped)
    if isinstance(listing.images, np.ndarray):
        value_range, size = image_format.value_range, image_format.size
        decoded = decode_array(listing.images, value_range, size, adapt=False)
    else:
        decoded = decode_all(listing.images, image_format, progress=progress)
    examples = [listing.examples[row] for row in _readable(listing, decoded)]
    _skipped(listing, decoded)
    scored = _labelled(decoded.images, examples, task)
    _find_groups(
        scored,
        listing,
        examples,
        decoded,
        miniatures_for_scoring(listing.images, decoded, progress),
    )
    return scored, bool(rows)


def _read(source: DataSource, context: ReadContext, group_by: str | None) -> Listing:
    if group_by is None:
        return read_source(source, context)
    if (columns := context.columns or {}).get("group"):
        raise InputError("Give the groups by a column or by --group-by, not by both.")
    listing = read_source(source, context._replace(columns={**columns, "group": ""}))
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
    own_miniatures: Tensor | None,
) -> Groups:
    """Find copies and groups, and set the ids. `own_miniatures` replaces those of `images`."""
    ids, times = (torch.from_numpy(decoded.metadata[name].copy()) for name in ("id", "taken"))
    if decoded.pixel_hashes is not None:
        images.with_ids(pixel_hashes=decoded.pixel_hashes)
    if own_miniatures is not None:
        images.with_ids(sketches=stored_sketch(own_miniatures))
    inputs = GroupingInputs(
        ids,
        images.pixel_hashes,
        images.strata,
        images.classes,
        miniatures(images.images) if own_miniatures is None else own_miniatures,
        declared=[example.group for example in examples],
        files=() if isinstance(listing.images, np.ndarray) else images.names,
        times=times,
    )
    groups = find_groups(inputs)
    images.with_ids(
        ids=ids,
        duplicate_ids=groups.duplicate_ids,
        group_ids=groups.group_ids,
        subject_ids=groups.subject_ids,
    )
    return groups


def _decode_and_split(
    listing: Listing, decoder: Decoder, seed: int, cache: ImageCache | None = None
) -> SplitImages:
    """Decode, group and split. The format is provisional until the training images are known."""
    given = given_splits(listing.examples)
    if "train" not in given:
        raise InputError("The data has only held-out images. Add a training split.")
    first = decoder.decode(given == "train")
    rows = np.array(_readable(listing, first))
    examples = [listing.examples[row] for row in rows.tolist()]
    images = _labelled(first.images, examples, _find_task(examples, listing))
    groups = _find_groups(images, listing, examples, first, decoder.miniatures())
    splits = assign_splits(given[rows], images.strata, groups, seed)
    decoded = decoder.decode(np.isin(np.arange(len(given)), rows[splits == "train"]))
    if decoded is not first:
        images.with_ids(pixel_hashes=hash_pixels(decoded.images))

    members = [torch.from_numpy(np.flatnonzero(splits == split)) for split in SPLITS]
    order = torch.cat(members)
    split_images = SplitImages(
        replace(decoded, metadata=decoded.metadata[order.numpy()]),
        [len(part) for part in members],
        torch.from_numpy(rows)[order],
        {name: column[order] for name, column in images.id_columns().items()},
        groups.description,
    )
    if cache and (stored := cache.store(split_images, gather_chunks(decoded.images, order))):
        return stored
    pixels = collect(gather_chunks(decoded.images, order), len(order))
    return replace(split_images, decoded=replace(split_images.decoded, images=pixels))


def _as_splits(listing: Listing, split_images: SplitImages, name: str) -> Splits:
    examples = [listing.examples[row] for row in split_images.rows.tolist()]
    whole = _labelled(split_images.decoded.images, examples, _find_task(examples, listing))
    whole.with_ids(**split_images.columns)
    ends = [0, *accumulate(split_images.counts)]
    train, val, test = (whole.take(slice(*bounds)) for bounds in pairwise(ends))
    _check_groups(examples[: ends[2]], examples[ends[2] :])
    skipped = _skipped(listing, split_images.decoded)
    data = Splits(
        train, val, test, split_images.decoded.format, name, skipped, split_images.grouping
    )
    vars(data)["pool"] = whole.take(slice(ends[2]))  # which spares a copy
    return data


def _find_task(examples: Sequence[Example], listing: Listing) -> Task:
    labels = [example.label for example in examples]
    return task_for(labels).from_labels(labels, listing.classes)


def _labelled(images: Tensor, examples: Sequence[Example], task: Task) -> ImageSet:
    labels = task.encode([example.label for example in examples])
    return ImageSet(images, labels, task.classes, tuple(e.name for e in examples), type(task))


def _readable(listing: Listing, decoded: Decoded) -> list[int]:
    rows = [row for row in range(len(listing.examples)) if row not in decoded.unreadable]
    if not rows:
        raise InputError(f"None of the images can be read: {_reasons(listing, decoded)[1]}.")
    return rows


def _skipped(listing: Listing, decoded: Decoded) -> dict[str, str]:
    skipped, reasons = _reasons(listing, decoded)
    if skipped:
        logger.warning(f"Left out {len(skipped)} of the files: {reasons}.")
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
        logger.warning(
            f"There are no test images of {some(untested)}, so the accuracy says nothing of them."
        )


def _check_groups(pool: Sequence[Example], test: Sequence[Example]) -> None:
    """Warn if the user's split, which is kept as given, divides a group."""
    pool_groups, test_groups = ({e.group for e in examples if e.group} for examples in (pool, test))
    if divided := sorted(pool_groups & test_groups):
        logger.warning(
            f"The given split has groups both in the test set and outside it: {some(divided)}. "
            "Their test images count as leaks. Without a given split, groups stay whole."
        )

"""Labelled images, as tensors."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convnetlab.data.chunked import chunks, collect, gather_chunks
from convnetlab.data.grouping.sketches import miniatures, stored_sketch
from convnetlab.data.image_format import ImageFormat
from convnetlab.tasks.base import Task
from convnetlab.tasks.predictions import Predictions
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.utils.errors import InputError
from convnetlab.utils.seeding import stream

SPLITS = ("train", "val", "test")


ID_COLUMNS = ("ids", "pixel_hashes", "duplicate_ids", "group_ids", "subject_ids", "sketches")


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Decoded images with their labels, names and ids."""

    images: Tensor
    """uint8, (N, C, H, W)."""
    labels: Tensor
    """As the task encodes them. For single labels int64, (N,): positions in `classes`."""
    classes: tuple[str, ...]
    names: tuple[str, ...] = ()
    """Where each image is in its source; its position, if not given."""
    task_kind: type[Task] = SingleLabel

    def __post_init__(self) -> None:
        if self.images.dtype != torch.uint8 or self.images.ndim != 4:
            raise InputError("An ImageSet holds uint8 (N, C, H, W). load_data takes other arrays.")
        if len(self.images) != len(self.labels):
            raise InputError(f"There are {len(self.images)} images but {len(self.labels)} labels.")
        if not self.names:
            object.__setattr__(self, "names", tuple(map(str, range(len(self)))))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        count, channels, height, width = self.images.shape
        return (
            f"ImageSet({count} images of {channels}×{height}×{width}, {len(self.classes)} classes)"
        )

    @property
    def task(self) -> Task:
        return self.task_kind(self.classes)

    @property
    def strata(self) -> Tensor:
        """The position of one class for each image, by which splits and folds are kept even."""
        return self.task.strata(self.labels)

    def like(self, images: Tensor, labels: Tensor, names: tuple[str, ...] = ()) -> "ImageSet":
        """Make a set of other images, for the same task."""
        return ImageSet(images, labels, self.classes, names, self.task_kind)

    def predicted(self, outputs: Tensor, rows: Tensor | slice = slice(None)) -> Predictions:
        """Pair a model's outputs with the labels and ids of the images at these rows."""
        return Predictions(
            self.task, outputs, self.labels[rows], self.ids[rows], self.group_ids[rows]
        )

    def take(self, rows: Tensor | slice) -> "ImageSet":
        """Select images by position or by a mask. A slice copies nothing."""
        if isinstance(rows, slice):
            images, names = self.images[rows], self.names[rows]
        else:
            rows = torch.arange(len(self))[rows]
            images = collect(gather_chunks(self.images, rows), len(rows))
            names = tuple(self.names[row] for row in rows.tolist())
        columns = {name: column[rows] for name, column in self.id_columns().items()}
        return self.like(images, self.labels[rows], names).with_ids(**columns)

    def __add__(self, other: "ImageSet") -> "ImageSet":
        if not len(other):
            return self
        parts = (part for images in (self.images, other.images) for part in chunks(images))
        images, labels = collect(parts, len(self) + len(other)), [self.labels, other.labels]
        names = self.id_columns() | other.id_columns()
        columns = {name: torch.cat([getattr(self, name), getattr(other, name)]) for name in names}
        whole = self.like(images, torch.cat(labels), self.names + other.names)
        return whole.with_ids(**columns)

    def __getstate__(self) -> dict[str, object]:
        """Clone the tensors, since pickling a view would store its whole base tensor."""
        return {k: v.clone() if isinstance(v, Tensor) else v for k, v in vars(self).items()}

    def id_columns(self) -> dict[str, Tensor]:
        """Return those of the `ID_COLUMNS` that have been set or computed."""
        return {name: vars(self)[name] for name in ID_COLUMNS if name in vars(self)}

    def with_ids(self, **columns: Tensor) -> "ImageSet":
        """Set any of the `ID_COLUMNS`, which otherwise follow from the pixels, and return self."""
        vars(self).update(columns)
        return self

    def sample(self, count: int, seed: int, purpose: str) -> "ImageSet":
        """Draw at most `count` random images, in random order."""
        return self.take(torch.randperm(len(self), generator=stream(seed, purpose))[:count])

    def class_counts(self) -> Tensor:
        return self.strata.bincount(minlength=len(self.classes))

    @cached_property
    def pixel_hashes(self) -> Tensor:
        """One int64 an image, equal for images with equal pixels."""
        return hash_pixels(self.images)

    @cached_property
    def ids(self) -> Tensor:
        """A hash of each image's file or array, whatever its name, label and decoded size."""
        return self.pixel_hashes

    @cached_property
    def duplicate_ids(self) -> Tensor:
        """An id shared by copies of one image, edited ones too if `load_data` found any."""
        return self.pixel_hashes

    @cached_property
    def group_ids(self) -> Tensor:
        """An id shared by images that are not independent, which a split must keep together."""
        return self.duplicate_ids

    @cached_property
    def subject_ids(self) -> Tensor:
        """An id shared by images of one class and one user-given group name, in any data set."""
        return self.ids

    @cached_property
    def sketches(self) -> Tensor:
        """Perceptual descriptors, int8 (N, D), which survive resizing and recompression."""
        return stored_sketch(miniatures(self.images))


@dataclass(frozen=True, eq=False)
class Splits:
    """Images to learn from (`train`), to make choices on (`val`) and to score once (`test`)."""

    train: ImageSet
    val: ImageSet
    test: ImageSet
    format: ImageFormat
    name: str = "data"
    skipped: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The files that were left out, each with the reason."""
    grouping: str = field(default="", repr=False)
    """Which groups the images come in, in words."""
    known_ids: Tensor = field(default_factory=lambda: torch.empty(0).long(), repr=False)
    """The images that a source run has learned from, on which a model cannot be judged."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @property
    def task(self) -> Task:
        return self.train.task

    @cached_property
    def pool(self) -> ImageSet:
        """All that a model may learn from: the training images, then the validation images."""
        return self.train + self.val

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "pool"}

    def digest(self) -> str:
        """Hash the images, labels, groups and splits."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        digest.update(self.known_ids.numpy().tobytes())
        for _, images in self.items():
            digest.update(repr(images.images.shape).encode())
            digest.update(images.pixel_hashes.numpy().tobytes())
            digest.update(images.labels.numpy().tobytes())
            digest.update(images.group_ids.numpy().tobytes())
        return digest.hexdigest()

    def leaks(self) -> Tensor:
        """Mark the test images that share a group with other images, as a given split allows."""
        return torch.isin(self.test.group_ids, self.pool.group_ids)

    def items(self) -> Iterator[tuple[str, ImageSet]]:
        return zip(SPLITS, (self.train, self.val, self.test), strict=True)


def hash_pixels(images: Tensor) -> Tensor:
    """Hash the pixels of each image to one int64."""
    return hash_rows(images.movedim(1, 3).numpy(force=True))


def hash_rows(array: NDArray[Any]) -> Tensor:
    """Hash the bytes of each row of an array to one int64."""

    def hashes(part: NDArray[Any]) -> bytes:
        return b"".join(hashlib.sha256(row).digest()[:8] for row in np.ascontiguousarray(part))

    # Threads only help where a row takes longer to hash than to hand over.
    with ThreadPoolExecutor(torch.get_num_threads() if array[:1].nbytes > 2**15 else 1) as pool:
        digests = b"".join(pool.map(hashes, chunks(array)))
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64))

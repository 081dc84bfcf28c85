"""Labelled images, as tensors."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from convnetlab.data.imageformat import ImageFormat
from convnetlab.data.mapped import chosen_portions, collect, portions
from convnetlab.errors import InputError
from convnetlab.seeding import stream

SPLITS = ("train", "val", "test")


_IDENTITIES = ("fingerprints", "pictures", "units")


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    images: Tensor
    """uint8, (N, C, H, W)."""
    labels: Tensor
    """int64, (N,): positions in `classes`."""
    classes: tuple[str, ...]
    names: tuple[str, ...] = ()
    """Where each image is in its source; its position, if not given."""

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

    def take(self, rows: Tensor | slice) -> "ImageSet":
        """The images at these positions, or where this mask is true. A slice copies nothing."""
        if isinstance(rows, slice):
            images, names = self.images[rows], self.names[rows]
        else:
            rows = torch.arange(len(self))[rows]
            images = collect(chosen_portions(self.images, rows), len(rows))
            names = tuple(self.names[row] for row in rows.tolist())
        known = {name: getattr(self, name)[rows] for name in _IDENTITIES if name in vars(self)}
        return ImageSet(images, self.labels[rows], self.classes, names).knowing(**known)

    def __add__(self, other: "ImageSet") -> "ImageSet":
        if not len(other):
            return self
        parts = (part for images in (self.images, other.images) for part in portions(images))
        images, labels = collect(parts, len(self) + len(other)), [self.labels, other.labels]
        known = {
            name: torch.cat([getattr(self, name), getattr(other, name)]) for name in _IDENTITIES
        }
        whole = ImageSet(images, torch.cat(labels), self.classes, self.names + other.names)
        return whole.knowing(**known)

    def __getstate__(self) -> dict[str, object]:
        """A view would be pickled with all that it is a view of."""
        return {k: v.clone() if isinstance(v, Tensor) else v for k, v in vars(self).items()}

    def knowing(self, **identities: Tensor) -> "ImageSet":
        """Itself, once given any of `fingerprints`, `pictures` and `units`."""
        vars(self).update(identities)
        return self

    def sample(self, count: int, seed: int, purpose: str) -> "ImageSet":
        """At most `count` random images, in random order."""
        return self.take(torch.randperm(len(self), generator=stream(seed, purpose))[:count])

    def class_counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.classes))

    @cached_property
    def fingerprints(self) -> Tensor:
        """One int64 an image, equal for images with equal pixels."""
        return fingerprints_of(self.images)

    @cached_property
    def pictures(self) -> Tensor:
        """The same, but equal for resized and recompressed copies too if `load_data` found any."""
        return self.fingerprints

    @cached_property
    def units(self) -> Tensor:
        """The same, but equal for all images that a split must keep together."""
        return self.pictures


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

    @property
    def classes(self) -> tuple[str, ...]:
        return self.train.classes

    @cached_property
    def pool(self) -> ImageSet:
        """All that a model may learn from: the training images, then the validation images."""
        return self.train + self.val

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "pool"}

    def digest(self) -> str:
        """Changes with any image, label or split."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for _, images in self.items():
            digest.update(repr(images.images.shape).encode())
            digest.update(torch.stack([images.fingerprints, images.labels]).numpy().tobytes())
        return digest.hexdigest()

    def items(self) -> Iterator[tuple[str, ImageSet]]:
        return zip(SPLITS, (self.train, self.val, self.test), strict=True)


def fingerprints_of(images: Tensor) -> Tensor:
    arrays = (part.permute(0, 2, 3, 1).contiguous().numpy() for part in portions(images))
    digests = b"".join(hashlib.sha256(image).digest()[:8] for array in arrays for image in array)
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64))

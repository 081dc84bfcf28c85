"""Regularisers that move pixels."""

from math import log, radians
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt

from convnetlab.data import transforms
from convnetlab.data.image_set import ImageSet
from convnetlab.training.regularisers.base import Batch, Regulariser, RegulariserContext
from convnetlab.utils.errors import InputError
from convnetlab.utils.pixels import Size, size_of
from convnetlab.utils.settings import Probability, when_true

_GOLDEN = 2654435769  # 2³² over the golden ratio: its multiples scatter evenly


class Flip(Regulariser):
    """Mirroring of half the images. Left-right flips alternate, so none repeats its last view."""

    flip: bool = False
    flip_vertical: bool = False

    @property
    def active(self) -> bool:
        return self.flip or self.flip_vertical

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        images = batch.images
        if self.flip:
            first_side = (batch.rows * _GOLDEN + context.seed % 2**32) >> 31
            images = transforms.flip(images, (first_side + batch.visits) % 2 == 1, dim=3)
        if self.flip_vertical:
            images = transforms.flip(images, context.uniform(len(images)) < 0.5, dim=2)
        return batch.with_images(images)


class Fivefold(Regulariser):
    fivefold: bool = False

    @property
    def active(self) -> bool:
        return self.fivefold

    @property
    def copies(self) -> int:
        return 5

    def examples(self, images: ImageSet, context: RegulariserContext) -> ImageSet:
        return images.like(transforms.fivefold(images.images), torch.cat([images.labels] * 5))


class Translate(Regulariser):
    translate: Annotated[NonNegativeInt, when_true(2)] = 0
    """The longest shift, in pixels."""
    translate_fill: transforms.Fill = "reflect"

    @property
    def active(self) -> bool:
        return self.translate > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        size = size_of(batch.images)
        if self.translate >= min(size):
            raise InputError(f"translate={self.translate} is too far for {min(size)}-pixel images.")
        return _random_window(batch, context, size, self.translate, self.translate_fill)


class Crop(Regulariser):
    crop: Annotated[NonNegativeInt, Field(strict=True)] = 0
    """The side of the window. At evaluation the net sees the central one."""
    crop_padding: NonNegativeInt = 0

    @property
    def active(self) -> bool:
        return self.crop > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        return _random_window(batch, context, (self.crop, self.crop), self.crop_padding, "zeros")


class ResizedCrop(Regulariser):
    resized_crop: Annotated[Probability, when_true(0.65)] = 0
    """The greatest share of the area that is cut away."""

    @property
    def active(self) -> bool:
        return self.resized_crop > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        count = len(batch.images)
        area = context.uniform(count, low=1 - self.resized_crop)
        log_ratio = context.uniform(count, low=-1) * (-area.log()).clamp(max=log(4 / 3))
        sides = (area[:, None] * torch.stack([log_ratio, -log_ratio], 1).exp()).sqrt()
        corners = context.uniform(count, 2) * (1 - sides)
        return batch.with_images(transforms.zoom(batch.images, corners, sides))


class Rotate(Regulariser):
    rotate: Annotated[float, Field(ge=0, le=180), when_true(15)] = 0
    """The widest turn, in degrees."""

    @property
    def active(self) -> bool:
        return self.rotate > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        angles = context.uniform(len(batch.images), low=-1) * radians(self.rotate)
        return batch.with_images(transforms.rotate(batch.images, angles))


def _random_window(
    batch: Batch, context: RegulariserContext, window: Size, margin: int, fill: transforms.Fill
) -> Batch:
    images = transforms.pad(batch.images, margin, fill)
    top, left = (
        context.integers(len(images), below=length - side + 1)
        for length, side in zip(size_of(images), window, strict=True)
    )
    return batch.with_images(transforms.crop(images, top, left, window))

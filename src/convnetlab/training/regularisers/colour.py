"""Regularisers that change the values of pixels. The results are not clipped to [0, 1]."""

from math import sqrt
from typing import Annotated, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from convnetlab.data import transforms
from convnetlab.data.image_set import ImageSet
from convnetlab.training.regularisers.base import Batch, Regulariser, RegulariserContext
from convnetlab.utils.pixels import as_bytes, as_float, size_of
from convnetlab.utils.settings import Share, when_true


class Contrast(Regulariser):
    contrast: Annotated[Share, when_true(0.2)] = 0
    """Each image is multiplied by a factor within this distance of 1."""

    @property
    def active(self) -> bool:
        return self.contrast > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        factors = context.uniform(len(batch.images), low=1 - self.contrast, high=1 + self.contrast)
        return batch.with_images(transforms.scale(batch.images, factors))


class Tint(Regulariser):
    tint: Annotated[Share, when_true(10 / 255)] = 0
    """The most that is added to a channel, or taken from it."""

    @property
    def active(self) -> bool:
        return self.tint > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        colours = context.uniform(*batch.images.shape[:2], 1, 1, low=-self.tint, high=self.tint)
        return batch.with_images(as_float(batch.images) + colours)


class InputNoise(Regulariser):
    input_noise: Annotated[Share, when_true(0.05)] = 0
    """The standard deviation, for either kind."""
    input_noise_kind: Literal["gaussian", "uniform"] = "gaussian"
    noisy_copies: NonNegativeInt = 0
    """Train on this many fixed 8-bit copies of each image, instead of drawing new noise."""

    @property
    def active(self) -> bool:
        return self.input_noise > 0

    @property
    def copies(self) -> int:
        return self.noisy_copies or 1

    def examples(self, images: ImageSet, context: RegulariserContext) -> ImageSet:
        if not self.noisy_copies:
            return images
        blocks = images.images.split(1024) * self.noisy_copies
        copies = torch.cat([as_bytes(self._noisy(block, context)) for block in blocks])
        return images.like(copies, torch.cat([images.labels] * self.noisy_copies))

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        return batch if self.noisy_copies else batch.with_images(self._noisy(batch.images, context))

    def _noisy(self, images: Tensor, context: RegulariserContext) -> Tensor:
        if self.input_noise_kind == "gaussian":
            noise = context.normal_like(images)
        else:
            noise = context.uniform(*images.shape, low=-sqrt(3), high=sqrt(3)).to(images.device)
        return as_float(images).add(noise, alpha=self.input_noise)


class Cutout(Regulariser):
    cutout: Annotated[Share, when_true(0.4)] = 0
    """The side of a grey box, as a share of the image's. It may reach over the edge."""

    @property
    def active(self) -> bool:
        return self.cutout > 0

    def augment(self, batch: Batch, context: RegulariserContext) -> Batch:
        centres = context.uniform(len(batch.images), 2)
        sides = torch.full_like(centres[:, 0], self.cutout)
        hidden = transforms.boxes(size_of(batch.images), centres, sides)
        return batch.with_images(torch.where(hidden, 0.5, as_float(batch.images)))

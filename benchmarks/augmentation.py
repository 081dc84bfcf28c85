"""Crop, flip, contrast and normalise: from stored bytes to a float batch."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

import convnetlab as cnl
from benchmarks.measure import Row, race
from convnetlab.data.chunked import gather
from convnetlab.models.nets.normalisation import Standardise
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.training.regularisers.base import Batch, RegulariserContext

_MEAN, _DEVIATION = [0.49, 0.48, 0.45], [0.25, 0.24, 0.26]


def rows(data: Path) -> Iterator[Row]:
    small = cnl.load_data(data / "svhn").train.images
    yield _row(small, window=32, padding=4, batch_size=256, target="4×")
    large = cnl.load_data(data / "flowers", image_size=256).train.images
    yield _row(large, window=224, padding=0, batch_size=16, target="2×")


def _row(images: torch.Tensor, window: int, padding: int, batch_size: int, target: str) -> Row:
    import albumentations as a
    import kornia.augmentation as k

    batches = torch.randperm(len(images)).split(batch_size) * 2
    recipe = cnl.Recipe(model="lenet", crop=window, crop_padding=padding, flip=True, contrast=0.2)
    standardise = Standardise(_MEAN, _DEVIATION)
    context = RegulariserContext(standardise, SingleLabel(()), torch.Generator())

    def ours() -> None:
        for chosen in batches:
            batch = Batch(gather(images, chosen), chosen, chosen)
            for regulariser in recipe.training.regularisers:
                batch = regulariser.augment(batch, context)
            standardise(batch.images)

    # Multiplying by a factor is what Kornia calls contrast, and the others brightness or noise.
    kornia = torch.nn.Sequential(
        k.RandomCrop((window, window), padding=padding or None),
        k.RandomHorizontalFlip(),
        k.RandomContrast((0.8, 1.2), clip_output=False),
        k.Normalize(_MEAN, _DEVIATION),
    )
    albumentations = a.Compose(
        [
            *([a.Pad(padding)] if padding else []),
            a.RandomCrop(window, window),
            a.HorizontalFlip(),
            a.MultiplicativeNoise((0.8, 1.2), p=1),
            a.Normalize(_MEAN, _DEVIATION),
        ]
    )
    torchvision = v2.Compose(
        [
            v2.RandomCrop(window, padding=padding or None),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(brightness=0.2),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(_MEAN, _DEVIATION),
        ]
    )
    planes, arrays = images.contiguous(), images.permute(0, 2, 3, 1).numpy()

    def by_kornia() -> None:
        for chosen in batches:
            kornia(planes[chosen] / 255)

    def by_albumentations() -> None:
        for chosen in batches:
            np.stack([albumentations(image=arrays[row])["image"] for row in chosen.tolist()])

    def by_torchvision() -> None:
        for chosen in batches:
            torch.stack([torchvision(planes[row]) for row in chosen.tolist()])

    runners = {
        "convnetlab": ours,
        "Kornia": by_kornia,
        "Albumentations": by_albumentations,
        "torchvision": by_torchvision,
    }
    return race(f"augmentation, {window} px", target, 2 * len(images), runners)

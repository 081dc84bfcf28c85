"""From a folder of JPEGs to bytes at 224 px."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import convnetlab as cnl
from benchmarks.measure import Row, race
from benchmarks.scale import write_photos


def rows(data: Path) -> Iterator[Row]:
    yield from _rows("JPEGs", data / "flowers" / "train")
    with tempfile.TemporaryDirectory() as photos:
        write_photos(Path(photos), 40)
        yield next(_rows("12-megapixel JPEGs", Path(photos)))


def _rows(kind: str, folder: Path) -> Iterator[Row]:
    transform = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])
    files = datasets.ImageFolder(folder, transform)

    def load(cache: str | None) -> None:
        with tempfile.TemporaryDirectory() as empty:
            with mock.patch.dict(os.environ, CONVNETLAB_CACHE=cache or empty):
                splits = cnl.load_data(folder, image_size=224)
            for _, images in splits.items():
                images.images[:, 0, ::4, 0].max()  # touches every page of a mapped file

    with tempfile.TemporaryDirectory() as kept:
        for task, cache, target in (("", None, "2×"), (", from the cache", kept, "20×")):
            runners = {
                "convnetlab": partial(load, cache),
                "torchvision, two workers": lambda: list(DataLoader(files, 10, num_workers=2)),
            }
            yield race(f"reading {kind} to 224 px{task}", target, len(files), runners)

"""The default `fit` beside fastai on small images and on ten images a class."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

import convnetlab as cnl
from benchmarks.commands import MOBILENET, against_fastai
from benchmarks.measure import Row
from convnetlab.data.splitting import stratified_subset

_TEST_IMAGES = 1000
_SETS = ("flowers", "tiny-imagenet-b", "fashion-mnist", "svhn")


def few_image_rows(data: Path) -> Iterator[Row]:
    for name in _SETS:
        yield _row(f"{name}, 10 a class", cut_down(data / name, 10))


def rows(data: Path) -> Iterator[Row]:
    yield _row("tiny-imagenet-b", cut_down(data / "tiny-imagenet-b"))
    yield _row("fashion-mnist, 200 a class", cut_down(data / "fashion-mnist", 200))
    yield _row("svhn", cut_down(data / "svhn"))


def cut_down(folder: Path, per_class: int = 0) -> cnl.Splits:
    data = cnl.load_data(folder)
    data = replace(data, test=data.test.sample(_TEST_IMAGES, 0, "benchmark"))
    pool = stratified_subset(data.pool, 0, per_class=per_class)
    if len(pool) == len(data.pool):
        return data
    arrays = {"x_train": pool.images, "y_train": pool.labels}
    arrays |= {"x_test": data.test.images, "y_test": data.test.labels}
    return replace(cnl.load_data(arrays), format=data.format)


def write_folder(root: Path, images: cnl.ImageSet) -> None:
    for number, (image, label) in enumerate(zip(images.images, images.labels, strict=True)):
        folder = root / f"class {label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(folder / f"{number}.png")


def _row(task: str, data: cnl.Splits) -> Row:
    """Both read the same folder of PNG files."""
    with tempfile.TemporaryDirectory() as root:
        write_folder(Path(root, "train"), data.pool)
        write_folder(Path(root, "test"), data.test)
        return against_fastai(task, Path(root), MOBILENET, "as accurate, faster")

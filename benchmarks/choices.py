"""How near the default `fit` comes to the best single candidate, judged on the test set."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import convnetlab as cnl
from benchmarks.measure import Row
from convnetlab.data.splitting import stratified_subset
from convnetlab.models.backbones.catalogue import backbones

_TEST_IMAGES = 1000
DINO, MOBILENET, RESNET = (backbones(role)[0].model for role in ("first", "cheap", "tunable"))
_CANDIDATES = {
    "DINOv2": {"model": DINO},
    "DINOv2 with RBF": {"model": DINO, "head": "rbf"},
    "MobileNetV3": {"model": MOBILENET},
    "ResNet-18": {"model": RESNET, "size": 128},
    "`fastnet`": {"model": "fastnet"},
}


def rows(data: Path) -> Iterator[Row]:
    for name in ("flowers", "tiny-imagenet-b", "fashion-mnist", "svhn"):
        yield _row(f"{name}, 10 a class", cut_down(data / name, 10))
        if name == "svhn":  # probes are 30 points behind here, and slow
            yield _row(name, cut_down(data / name), only="`fastnet`")
        else:
            yield _row(name, cut_down(data / name, 200))


def cut_down(folder: Path, per_class: int = 0) -> cnl.Splits:
    data = cnl.load_data(folder)
    data = replace(data, test=data.test.sample(_TEST_IMAGES, 0, "benchmark"))
    pool = stratified_subset(data.pool, 0, per_class=per_class)
    if len(pool) == len(data.pool):
        return data
    arrays = {"x_train": pool.images, "y_train": pool.labels}
    arrays |= {"x_test": data.test.images, "y_test": data.test.labels}
    return replace(cnl.load_data(arrays), format=data.format)


def _row(name: str, data: cnl.Splits, only: str = "") -> Row:
    with cnl.quiet():
        chosen = cnl.fit(data)
        scores = {
            title: cnl.fit(data, **settings).metrics["accuracy"]
            for title, settings in _CANDIDATES.items()
            if title == only or not only
        }
    best, accuracy = max(scores, key=scores.__getitem__), chosen.metrics["accuracy"]
    gap = f"{100 * (accuracy - scores[best]):+.1f} points"
    return Row(
        name, f"{accuracy:.1%}, {chosen.model_name}", f"{best} {scores[best]:.1%}", gap, "−1"
    )

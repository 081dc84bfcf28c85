"""Whether intervals cover the truth on images that are not independent; which copies are found."""

import io
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

import convnetlab as cnl
from benchmarks.measure import Row

_SIMULATIONS, _SUBJECTS, _SIDE = 100, 60, 64
_MEMORISER = {"model": "mlp", "hidden": [64], "size": 16, "steps": 100, "lr": 0.01}
_PLANTED_AMONG, _PLANTED = 900, 200

Edit = Callable[[Image.Image], Image.Image]


def coverage_rows(data: Path) -> Iterator[Row]:
    """Each flower photo is a subject with a random label, so the true accuracy is one half."""
    photos = _pictures(cnl.load_data(data / "flowers", image_size=_SIDE).pool)
    kinds: dict[str, tuple[list[Edit], str]] = {
        "independent images": ([Image.Image.copy], "{random}"),
        "mirrored, cropped and dimmed copies": ([Image.Image.copy, *_AUGMENTATIONS], "{random}"),
        "tracks, named `TRACK_FRAME`": ([_frame] * 6, "{subject}_{frame}"),
        "tracks, numbered through": ([_frame] * 6, "IMG_{number}"),
        "tracks, named at random": ([_frame] * 6, "{random}"),
    }
    for kind, (edits, naming) in kinds.items():
        found = [_simulate(photos, edits, naming, seed) for seed in range(_SIMULATIONS)]
        covered = np.mean([m["interval"][0] <= 0.5 <= m["interval"][1] for m in found])
        accuracy = np.mean([metrics["accuracy"] for metrics in found])
        yield Row(kind, f"covers {covered:.0%}; mean accuracy {accuracy:.1%}", "", "", "95%; 50%")


def copy_rows(data: Path) -> Iterator[Row]:
    edits = {"saved anew": _saved_anew, "mirrored": ImageOps.mirror, "dimmed": _dimmed}
    edits |= {"cropped": _cropped, "tilted": _tilted}
    for name in ("flowers", "cifar-10-batches-bin", "svhn", "fashion-mnist"):
        random.seed(0)
        whole = cnl.load_data(data / name)
        images = whole.pool + whole.test
        originals, found = _pictures(images.sample(_PLANTED_AMONG, 0, "benchmark")), []
        for kind, edit in edits.items():
            pictures = [*originals, *map(edit, originals[:_PLANTED])]
            groups = _groups_of(np.stack(pictures))
            found.append(f"{kind} {(groups[:_PLANTED] == groups[len(originals) :]).mean():.0%}")
        sizes = images.group_ids.unique(return_counts=True)[1]
        own = f"as published, {sizes[sizes > 1].sum():,} of {len(images):,} in groups"
        yield Row(name, f"{', '.join(found)}; {own} of up to {sizes.max()}", "", "", "")


def _simulate(photos: list[Image.Image], edits: list[Edit], naming: str, seed: int) -> dict:
    random.seed(seed)
    with tempfile.TemporaryDirectory() as root, cnl.quiet():
        for subject, photo in enumerate(random.sample(photos, _SUBJECTS)):
            (folder := Path(root, random.choice("ab"))).mkdir(exist_ok=True)
            for frame, edit in enumerate(edits):
                parts = {"subject": subject, "frame": frame, "number": len(edits) * subject + frame}
                name = naming.format(**parts, random=f"{random.getrandbits(64):x}")
                edit(photo).save(folder / f"{name}.png", compress_level=0)
        return cnl.fit(cnl.load_data(root, split_seed=seed), **_MEMORISER).metrics


def _groups_of(array: np.ndarray) -> np.ndarray:
    data = cnl.load_data((array, np.arange(len(array)) % 2))
    images = data.pool + data.test
    return images.group_ids[torch.tensor(list(map(int, images.names))).argsort()].numpy()


def _pictures(images: cnl.ImageSet) -> list[Image.Image]:
    return [Image.fromarray(one.movedim(0, 2).squeeze(2).numpy()) for one in images.images]


def _cropped(image: Image.Image) -> Image.Image:
    side = round(random.uniform(0.75, 0.95) * image.width)
    left, top = (random.randint(0, image.width - side) for _ in range(2))
    return image.crop((left, top, left + side, top + side)).resize(image.size)


def _dimmed(image: Image.Image) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.6, 0.9))


def _tilted(image: Image.Image) -> Image.Image:
    return image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)


def _saved_anew(image: Image.Image) -> Image.Image:
    scale, file = random.uniform(0.75, 1.5), io.BytesIO()
    resized = image.resize([round(scale * side) for side in image.size])
    resized.save(file, "JPEG", quality=random.randint(60, 90))
    return Image.open(file).resize(image.size)


def _frame(image: Image.Image) -> Image.Image:
    """Another view of the subject, with its own light and noise."""
    pixels = np.asarray(_dimmed(_cropped(image)))
    noise = np.random.default_rng(random.getrandbits(32)).normal(0, 6, pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


_AUGMENTATIONS = ImageOps.mirror, _cropped, _dimmed

"""Time and private memory as the number of images grows. The images are made up."""

import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Row, command, process

Maker = Callable[[Path, int], None]

_LOAD = (
    "import sys, convnetlab.cli as c, convnetlab; "
    "c.tune_memory(); convnetlab.load_data(sys.argv[1])"
)


def small_rows(_: Path) -> Iterator[Row]:
    yield from _rows("24 px", _write_small, (5000, 50_000, 500_000))
    yield from _rows("24 px, half of them near copies of one", _write_copies, (5000, 50_000))


def photo_rows(_: Path) -> Iterator[Row]:
    yield from _rows("12 megapixels", write_photos, (200, 2000))


def _rows(kind: str, write: Maker, counts: tuple[int, ...]) -> Iterator[Row]:
    """`check` finds the images in the cache that loading left. `predict` decodes them again."""
    with tempfile.TemporaryDirectory() as scratch:
        images, run = Path(scratch, "images"), Path(scratch, "run")
        for count in counts:
            write(images, count)
            cache = Path(scratch, f"cache-{count}")
            jobs = {
                "load": ["-c", _LOAD, images],
                "check": ["-m", "convnetlab", "check", images, "--no-report"],
                "predict": ["-m", "convnetlab", "predict", run, images],
            }
            results = []
            for name, arguments in jobs.items():
                if name == "predict" and not run.exists():
                    quick = "--model=fastnet", "--set=steps=5", "--set=flip=false", "--no-report"
                    command("fit", images, "--out", run, *quick, cache=cache)
                results.append(f"{name} {process(*arguments, cache=cache)}")
            yield Row(f"{count:,} images of {kind}", "; ".join(results), "", "", "linear; 2 GB")


def _places(root: Path, count: int, suffix: str) -> Iterator[tuple[int, Path]]:
    """Those of the first `count` files, in four classes, that do not exist yet."""
    for label in range(4):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
    paths = ((number, root / f"{number % 4}/{number}.{suffix}") for number in range(count))
    return ((number, path) for number, path in paths if not path.exists())


def _scene(number: int, side: int) -> np.ndarray:
    """Noise, with a bright bar whose place is the class."""
    pixels = np.random.default_rng(number).integers(0, 160, (side, side, 3), np.uint8)
    pixels[side * (number % 4) // 4 :][: side // 8] += 90
    return pixels


def _write_small(root: Path, count: int) -> None:
    for number, path in _places(root, count, "png"):
        Image.fromarray(_scene(number, 24)).save(path, compress_level=0)


def _write_copies(root: Path, count: int) -> None:
    """Each copy differs a little, so none is found by its hash."""
    for number, path in _places(root, count, "png"):
        pixels = _scene(0 if number % 8 < 4 else number, 24)
        pixels[0, :3, 0] = list(number.to_bytes(3))
        Image.fromarray(pixels).save(path, compress_level=0)


def write_photos(root: Path, count: int) -> None:
    """Forty pictures of about 3 MB, each under many names. Every file is decoded all the same."""
    grain = np.random.default_rng(0).integers(0, 24, (3000, 4000, 1), np.uint8)
    for number, path in _places(root, count, "jpg"):
        if number >= 40:
            path.hardlink_to(path.with_stem(str(number % 40)))
            continue
        smooth = Image.fromarray(_scene(number, 32) // 2).resize((4000, 3000))
        Image.fromarray(np.asarray(smooth) + grain).save(file := io.BytesIO(), "JPEG", quality=85)
        path.write_bytes(file.getvalue())

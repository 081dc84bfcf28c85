"""The layouts of well-known data sets. Each reader returns None for a folder of another kind."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convnetlab.data.readers.arrays import list_arrays
from convnetlab.data.readers.folders import entries, image_files
from convnetlab.data.readers.listing import Example, Listing, name_below
from convnetlab.utils.errors import InputError

Pair = tuple[NDArray[Any], NDArray[Any]]

_CIFAR_PIXELS = 3 * 32 * 32
_IDX_IMAGES = re.compile(r"(?:.*-)?(train|t10k|test)-images[-.]idx3-ubyte(?:\.gz)?")
_SVHN_VALIDATION = {"train": 400, "extra": 200}  # images a class, as in Sermanet et al. 2012


def read_cifar(folder: Path) -> Listing | None:
    """Read the binary version of CIFAR-10 or CIFAR-100."""
    if (folder / "batches.meta.txt").exists() or any(folder.glob("data_batch_*.bin")):
        train = [f"data_batch_{number}.bin" for number in range(1, 6)]
        files, names, label_bytes = {"train": train, "test": ["test_batch.bin"]}, "batches.meta", 1
    elif (folder / "fine_label_names.txt").exists():
        files, names, label_bytes = (
            {"train": ["train.bin"], "test": ["test.bin"]},
            "fine_label_names",
            2,
        )
    elif (folder / "batches.meta").exists():
        raise InputError(f"{folder} is CIFAR's pickled version. Download its binary version.")
    else:
        return None

    def records(name: str) -> NDArray[np.uint8]:
        content = np.fromfile(folder / name, np.uint8)
        if len(content) % (label_bytes + _CIFAR_PIXELS):
            raise InputError(f"{folder / name} is cut off. Download it again.")
        return content.reshape(-1, label_bytes + _CIFAR_PIXELS)

    parts = {}
    for split, batch_names in files.items():
        rows = np.concatenate([records(name) for name in batch_names])
        parts[split] = rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1]
    names_file = folder / f"{names}.txt"
    return list_arrays(
        parts, names_file.read_text("utf-8-sig").split() if names_file.exists() else ()
    )


def read_svhn(folder: Path) -> Listing | None:
    """Read SVHN's .mat files. If `extra` is among them, hold out a validation set."""
    files = {part: folder / f"{part}_32x32.mat" for part in ("train", "test", "extra")}
    parts = {part: read_mat(path) for part, path in files.items() if path.exists()}
    if not parts:
        return None
    listing = list_arrays(parts)
    if "extra" not in parts:
        return listing
    examples = list(listing.examples)
    sizes, taken = Counter((e.split, e.label) for e in examples), Counter[tuple[Any, str]]()
    for row in np.random.default_rng(0).permutation(len(examples)):
        _, label, part, _ = examples[row]
        if part in _SVHN_VALIDATION:
            taken[part, label] += 1
            held_out = taken[part, label] <= min(_SVHN_VALIDATION[part], sizes[part, label] // 2)
            examples[row] = examples[row]._replace(split="val" if held_out else "train")
    return replace(listing, examples=examples)


def read_mat(path: Path) -> Pair:
    """Read a .mat file in SVHN's layout: X is (H, W, C, N), and in y 10 means the digit 0."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        content = loadmat(path, variable_names=("X", "y"))
        images, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel()
        digits = 1 <= labels.min() <= labels.max() <= 10
    except (MatReadError, OSError, ValueError, TypeError, LookupError, RuntimeError, zlib.error):
        raise InputError(f"{path} is damaged, or is not an SVHN file with X and y.") from None
    return images, labels % 10 if digits else labels


def read_idx(folder: Path) -> Listing | None:
    """Read IDX files, such as MNIST's."""
    parts: dict[str, Pair] = {}
    sources: dict[str, str] = {}
    for path in entries(folder):
        if path.is_file() and (match := _IDX_IMAGES.fullmatch(path.name)):
            split = "train" if match[1] == "train" else "test"
            stem = path.name.removesuffix(".gz").replace(".", "-")
            if sources.setdefault(split, stem) != stem:
                raise InputError(f"{folder} holds several IDX data sets. Give each its own folder.")
            labels = path.with_name(re.sub(r"images(.)idx3", r"labels\1idx1", path.name))
            parts[split] = _idx_array(path), _idx_array(labels)
    return list_arrays(dict(sorted(parts.items(), reverse=True))) if parts else None


def _idx_array(path: Path) -> NDArray[np.uint8]:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if content[:3] == b"\0\0\x08" and len(values) == prod(shape):
            return values.reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error):
        pass
    raise InputError(f"{path} is damaged, or is not an IDX file of bytes.")


def read_tiny_imagenet(folder: Path) -> Listing | None:
    """Read Tiny ImageNet, with `val` as the test set, since `test` has no labels."""
    annotations = folder / "val" / "val_annotations.txt"
    if not (annotations.exists() and (folder / "wnids.txt").exists()):
        return None
    ids = (folder / "wnids.txt").read_text("utf-8-sig").split()
    words = _first_two_columns(folder / "words.txt") if (folder / "words.txt").exists() else {}
    short = {wnid: words.get(wnid, wnid).split(",")[0] for wnid in ids}
    uses = Counter(short.values())
    names = {wnid: name if uses[name] == 1 else f"{name} ({wnid})" for wnid, name in short.items()}

    rows = [(path, wnid, "train") for wnid in ids for path in image_files(folder / "train" / wnid)]
    for file, wnid in _first_two_columns(annotations).items():
        if wnid in names:
            rows.append((folder / "val" / "images" / file, wnid, "test"))
    examples = [Example(name_below(folder, p), names[w], split) for p, w, split in rows]
    return Listing(examples, [path for path, _, _ in rows])


def _first_two_columns(path: Path) -> dict[str, str]:
    rows = (line.split("\t") for line in path.read_text("utf-8-sig").splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}


LAYOUTS: tuple[Callable[[Path], Listing | None], ...] = (
    read_cifar,
    read_svhn,
    read_idx,
    read_tiny_imagenet,
)

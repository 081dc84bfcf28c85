"""The readers of arrays, from Python and from .npz files."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.readers.label_checks import MEASUREMENTS, SEVERAL_LABELS
from convnetlab.data.readers.listing import Example, Listing, split_named
from convnetlab.utils.device import free_host_bytes
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.text import clean_name

_KEY_WORDS = {
    "images": {"x", "images", "image", "imgs", "data"},
    "labels": {"y", "labels", "label", "targets", "target"},
}
_CLASS_KEYS = ("classes", "class_names", "label_names", "target_names")


def read_npz(path: Path) -> Listing:
    """List the named arrays of an .npz file, without unpickling anything."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            arrays = dict(archive) if unpacked < free_host_bytes() else None
    except (
        ValueError,
        TypeError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        raise InputError(
            f"{path} is damaged, or holds Python objects, which are never unpickled. "
            "Save arrays of numbers or text with numpy.savez."
        ) from None
    if arrays is None:
        raise InputError(
            f"{path} unpacks to {unpacked / 1e9:,.1f} GB, more than the free memory. "
            "Save the images as files, or give a numpy.memmap from Python."
        )
    unnamed = {"arr_0": "images", "arr_1": "labels"} if len(arrays) == 2 else {}
    return read_named_arrays({unnamed.get(key, key): array for key, array in arrays.items()})


def read_named_arrays(arrays: Mapping[str, Any]) -> Listing:
    """List arrays named like `images` and `labels`, `x_train` and `y_train`, or `test_images`."""
    parts: dict[str | None, dict[str, Any]] = {}
    for key, array in arrays.items():
        words = re.split(r"[_ -]", key.lower())
        splits = [split for word in words if (split := split_named(word))]
        rest = "_".join(word for word in words if not split_named(word))
        for role in (role for role, names in _KEY_WORDS.items() if rest in names):
            part = parts.setdefault(splits[0] if splits else None, {})
            if role not in part or rest != "data":
                part[role] = array
    if not parts or any(len(part) < 2 for part in parts.values()):
        raise InputError(
            f"Cannot pair images with labels among the arrays {some(list(arrays), 10)}. "
            "Name them images and labels, or x_train, y_train, x_test and y_test."
        )
    classes = next((_label_texts(arrays[key]) for key in _CLASS_KEYS if key in arrays), [])
    pairs = {split: (part["images"], part["labels"]) for split, part in parts.items()}
    return replace(list_arrays(pairs, classes), label_heading=None if classes else "")


def list_arrays(parts: Mapping[Any, tuple[Any, Any]], classes: Sequence[str] = ()) -> Listing:
    """List (images, labels) pairs, keyed by split or None. Numeric labels index any `classes`."""
    examples, blocks = [], []
    for split, (images, labels) in parts.items():
        block, texts = as_image_array(images), _label_texts(labels, classes)
        if len(block) != len(texts):
            raise InputError(f"There are {len(block)} images but {len(texts)} labels.")
        prefix = f"{split}/" if split else ""
        examples += [Example(f"{prefix}{row}", text, split) for row, text in enumerate(texts)]
        blocks.append(block)
    if len(shapes := {block.shape[1:] for block in blocks}) > 1:
        raise InputError(f"The splits hold images of different shapes: {some(sorted(shapes))}.")
    if len(blocks) == 1:
        return Listing(examples, blocks[0], classes)
    kind = np.result_type(*blocks).newbyteorder("=")
    tensors = (torch.from_numpy(p.astype(kind)).movedim(3, 1) for b in blocks for p in chunks(b))
    return Listing(examples, collect(tensors, len(examples)).movedim(1, 3).numpy(), classes)


def as_image_array(images: Any) -> NDArray[Any]:
    """Convert (N, H, W), (N, C, H, W) or (N, H, W, C) to an array (N, H, W, C)."""
    array = _as_array(images)
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[1] in {1, 3} and array.shape[3] not in {1, 3}:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in {1, 3} or array.dtype.kind not in "buif":
        raise InputError(
            "Images must be numbers of shape (N, H, W), (N, C, H, W) or (N, H, W, C) with 1 or 3 "
            f"channels, not {array.dtype} of shape {array.shape}."
        )
    if array.size == 0:
        raise InputError("The array of images is empty.")
    return array


def _label_texts(labels: Any, classes: Sequence[str] = ()) -> list[str]:
    array = _label_array(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)  # one-hot
    if array.ndim != 1:
        is_measured = array.dtype.kind == "f" and (array != array.round()).any()
        raise InputError(
            f"Give one label for each image, not an array of shape {array.shape}. "
            f"{MEASUREMENTS if is_measured else SEVERAL_LABELS}."
        )
    if array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise InputError(
                f"Labels must be whole numbers or text, not fractions or NaN. {MEASUREMENTS}."
            )
        array = array.astype(np.int64)
    if classes and array.dtype.kind in "iu":
        if array.size and not 0 <= array.min() <= array.max() < len(classes):
            raise InputError(
                f"Labels run from {array.min()} to {array.max()}, but with {len(classes)} class "
                f"names they must run from 0 to {len(classes) - 1}."
            )
        return [classes[position] for position in array.tolist()]
    if array.dtype.kind == "O" and any(x is None or x != x for x in array):
        raise InputError("Some labels are missing (None or NaN). Leave those images out.")
    return [
        clean_name(x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x))
        for x in array.tolist()
    ]


def _label_array(labels: Any) -> NDArray[Any]:
    if isinstance(labels, list | tuple) or getattr(labels, "dtype", None) == np.dtype(object):
        kinds = list, tuple, set, frozenset, np.ndarray, torch.Tensor
        rows = [x for x in labels if isinstance(x, kinds) and getattr(x, "ndim", None) != 0]
        if rows:
            lengths = set(map(len, rows))
            if len(rows) < len(labels) or len(lengths) > 1:
                raise InputError(f"The labels are lists of different lengths. {SEVERAL_LABELS}.")
            labels = [sorted(row) if isinstance(row, set | frozenset) else row for row in rows]
    return _as_array(labels)


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor) and values.dtype == torch.bfloat16:
        values = values.float()
    try:
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except ValueError:
        raise InputError("The images differ in shape. Resize them, or give their files.") from None

"""Recognising segmentation masks that lie among the photos. Both name and content must fit."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convnetlab.data.decoding.decode import UnreadableImageError, opened

_WORD = (
    r"(?:mask|seg|segm|segmentation|gt|ground[ _-]?truth|label|labelids|anno?|annotation|trimap"
    r"|matte)s?"
)
_AFFIXED = re.compile(rf"(.+?)[ _.-]?{_WORD}(?:[ _-]?\d{{1,2}})?|{_WORD}[ _.-]?(.+)")
_IMAGE_AFFIX = re.compile(r"^(?:image|img)[ _.-]?(?=.)|[ _.-](?:image|img|rgb|sat|raw)$")
_FOLDER = re.compile(rf"(?:.*[ _.-])?{_WORD}(?:[ _.-].*|class|object|\d+)?")
_HINT = re.compile(_WORD)
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif")
_SIDE = 128
_TRIES = 20


class _Sample(NamedTuple):
    size: tuple[int, int]
    values: NDArray[Any]
    """Grey levels on a grid of pixels, not blended."""


def find_masks(paths: Sequence[Path]) -> dict[Path, str]:
    """Find the segmentation masks among these files, each with the reason to leave it out."""
    masks, undecided = dict[Path, str](), []
    votes = Counter[tuple[Path, bool]]()
    for path, photos, is_named in _candidates(paths):
        if is_named and votes[path.parent, False] >= _TRIES and not votes[path.parent, True]:
            continue  # such as photos of people in masks, which would all be decoded here
        if photo := next((p for p in photos if _is_mask_of(path, p, is_named=is_named)), None):
            near = (
                photo.name if photo.parent == path.parent else f"{photo.parent.name}/{photo.name}"
            )
            masks[path] = f"it is the mask of {near}"
        elif is_named:
            undecided.append(path)
        votes[path.parent, path in masks] += is_named and bool(photos)
    # Where most of the files that are named as masks proved to be, the rest need no photo.
    for path in undecided:
        is_among_masks = votes[path.parent, True] > votes[path.parent, False]
        if is_among_masks and (sample := _sample(path)) and _is_flat(sample.values):
            masks.setdefault(path, "it is a mask")
    return dict(sorted(masks.items()))


def _candidates(paths: Sequence[Path]) -> Iterator[tuple[Path, list[Path], bool]]:
    """Yield each possible mask, the photos it may belong to, and whether it is named as a mask."""
    by_stem = defaultdict[tuple[str, str], list[Path]](list)
    for path in paths:
        folder, _, name = str(path).rpartition(os.sep)
        by_stem[folder, name.rpartition(".")[0].lower()].append(path)
    for same_stem in (same_stem for same_stem in by_stem.values() if len(same_stem) > 1):
        for path in (path for path in same_stem if path.suffix.lower() not in _LOSSY):
            yield path, [other for other in same_stem if other != path], False

    # A mask's path speaks of masks more often than its photo's. Both may lie in "segmentation".
    of_folder = cache(
        lambda name: sum(bool(_FOLDER.fullmatch(p)) for p in Path(name.lower()).parts)
    )
    affixed = {
        stem: m for _, stem in by_stem if _HINT.search(stem) and (m := _AFFIXED.fullmatch(stem))
    }
    mentions = {(folder, stem): of_folder(folder) + (stem in affixed) for folder, stem in by_stem}
    fewest = min(mentions.values(), default=0)

    def core(stem: str) -> str:
        match = affixed.get(stem)
        return _IMAGE_AFFIX.sub("", (match[1] or match[2]) if match else stem)

    named = [key for key, count in mentions.items() if count > fewest]
    wanted = {core(stem) for _, stem in named}
    below = defaultdict[tuple[Path, str, int], list[Path]](list)
    for key, same_stem in by_stem.items() if named else ():
        for above in same_stem[0].parents if (stem := core(key[1])) in wanted else ():
            below[above, stem, mentions[key]] += same_stem
    for key in named:
        for path in by_stem[key]:
            places = product(path.parents, [core(key[1])], range(fewest, mentions[key]))
            nearest = next((below[place] for place in places if place in below), [])
            yield path, sorted(nearest, key=lambda p: p.parent.name != path.parent.name)[:2], True


def _is_mask_of(path: Path, photo_path: Path, *, is_named: bool) -> bool:
    if not (mask := _sample(path)) or _is_cut_out(mask.values):
        return False
    if not (_is_flat(mask.values) or (is_named and _is_black_and_white(mask.values))):
        return False
    if not (photo := _sample(photo_path)) or _is_flat(photo.values):
        return False
    if _is_black_and_white(photo.values) and np.mean(photo.values > 231) > 0.02:
        return False  # both are drawings
    if mask.values.shape != photo.values.shape or not (is_named or mask.size == photo.size):
        return is_named
    is_copy = np.abs(mask.values - photo.values).mean() < mask.values.std() / 8
    return is_named or not is_copy


def _sample(path: Path) -> _Sample | None:
    try:
        with opened(path) as image:
            size = image.size
            image.draft("L", (2 * _SIDE, 2 * _SIDE))
            grid = min(size[0], _SIDE), min(size[1], _SIDE)
            small = image.resize(grid, Image.Resampling.NEAREST)
            return _Sample(size, np.asarray(small.convert("F")))
    except UnreadableImageError:
        return None


def _is_flat(values: NDArray[Any]) -> bool:
    """Test whether the image consists of areas of one level each."""
    alike = np.mean(values[:, 1:] == values[:, :-1]) if values.shape[1] > 1 else 0
    return bool(alike >= 0.85 or (alike >= 0.4 and _share_of_commonest(values) >= 0.95))


def _is_black_and_white(values: NDArray[Any]) -> bool:
    """Test whether nearly all pixels are near black or white, as even in a JPEG of a mask."""
    return bool(np.mean((values < 24) | (values > 231)) >= 0.9)


def _is_cut_out(values: NDArray[Any]) -> bool:
    """Test whether the image is flat only because it shows a small subject on a blank ground."""
    subject = values != np.median(values)
    edges = subject[:, 1:] & (values[:, 1:] != values[:, :-1])
    is_textured = subject.mean() > 0.03 and edges.sum() > 0.6 * subject.sum()
    return bool(is_textured and _share_of_commonest(values[subject]) < 0.4)


def _share_of_commonest(values: NDArray[Any]) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(np.sort(counts)[-8:].sum() / values.size)

"""What every reader returns: examples as the source gives them, before decoding and splitting."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convnetlab.utils.text import clean_name

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_SPLIT_NAME = re.compile(r"(?:[a-z]+[ _-])??({})(?:[ _-]?(?:set|data|images|imgs|dir|folder|\d+))?")


class Example(NamedTuple):
    """One image's name and label, and any split and group that the source gives it."""

    name: str
    label: str
    split: str | None = None
    """`train`, `val` or `test`, if the source says."""
    group: str | None = None
    """Examples of one group stay in one split."""


@dataclass(frozen=True)
class Listing:
    """The examples of a source, with their undecoded images."""

    examples: Sequence[Example]
    images: Sequence[Path] | NDArray[Any]
    """One file for each example, or an array (N, H, W, C)."""
    classes: Sequence[str] = ()
    """The order of the classes, if the source has one."""
    skipped: dict[str, str] = field(default_factory=dict)
    label_heading: str | None = None
    """Set, if only to '', where the labels might be lists or measurements instead of classes."""


def split_named(word: str) -> str | None:
    """Return the split that a name such as `Training`, `valid` or `test_set` stands for."""
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(_SPLIT_NAME.pattern.format("|".join(words)), word.strip().lower()):
            return split
    return None


def name_below(folder: Path, path: Path) -> str:
    """Return a file's name in a data set: its path relative to the folder, if it lies there."""
    depth = len(folder.parts)  # Path.relative_to takes a tenth as long as decoding a small image
    is_below = path.parts[:depth] == folder.parts and path.is_absolute() == folder.is_absolute()
    return clean_name("/".join(path.parts[depth:]) if is_below else path.as_posix())

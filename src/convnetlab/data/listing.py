"""What every reader returns: examples as the source gives them, before decoding and splitting."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_SPLIT_NAME = re.compile(r"(?:[a-z]+[ _-])??({})(?:[ _-]?(?:set|data|images|imgs|dir|folder|\d+))?")
# Joiners and variation selectors change how other scripts and emoji look, but not ASCII.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]|(?<![^ -~])[\u200c\u200d\ufe00-\ufe0f]+|[\u200c\u200d]+$"
)


class Example(NamedTuple):
    name: str
    label: str
    split: str | None = None
    """`train`, `val` or `test`, if the source says."""
    group: str | None = None
    """Examples of one group stay in one split."""


@dataclass(frozen=True)
class Listing:
    examples: Sequence[Example]
    images: Sequence[Path] | NDArray[Any]
    """One file for each example, or an array (N, H, W, C)."""
    classes: Sequence[str] = ()
    """The order of the classes, if the source has one."""
    skipped: dict[str, str] = field(default_factory=dict)
    label_heading: str | None = None
    """Set, if only to '', where the labels might be lists or measurements instead of classes."""


def split_named(word: str) -> str | None:
    """The split that a name such as `Training`, `valid` or `test_set` stands for."""
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(_SPLIT_NAME.pattern.format("|".join(words)), word.strip().lower()):
            return split
    return None


def clean_name(text: str) -> str:
    """One spelling for a name, whichever way a system composes its accents."""
    if text.isascii():
        return text.replace("\0", "").strip()
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    return unicodedata.normalize("NFC", text).strip()


def clean_label(text: str) -> str:
    """One spelling for labels that look alike: plain spaces and hyphens, and nothing unseen."""
    if not (text.isascii() and text.isprintable()):
        text = clean_name(re.sub("[\u2010\u2011]", "-", _INVISIBLE.sub("", text)))
    return " ".join(text.split())


def name_below(folder: Path, path: Path) -> str:
    """What a file is called in a data set: its path from the folder, if it lies there."""
    depth = len(folder.parts)  # Path.relative_to takes a tenth as long as decoding a small image
    is_below = path.parts[:depth] == folder.parts and path.is_absolute() == folder.is_absolute()
    return clean_name("/".join(path.parts[depth:]) if is_below else path.as_posix())


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name)
        return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name

    return sorted(names, key=key)

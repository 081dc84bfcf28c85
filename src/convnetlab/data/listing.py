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


def split_named(word: str) -> str | None:
    """The split that a name such as `Training`, `valid` or `test_set` stands for."""
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(_SPLIT_NAME.pattern.format("|".join(words)), word.strip().lower()):
            return split
    return None


def clean_name(text: str) -> str:
    """One spelling for a name, whichever way a system composes its accents."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    return unicodedata.normalize("NFC", text).strip()


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name)
        return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name

    return sorted(names, key=key)

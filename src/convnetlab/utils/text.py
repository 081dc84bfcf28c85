"""Spelling and ordering the names of files and classes."""

import re
import unicodedata
from collections.abc import Iterable

# Joiners and variation selectors change how other scripts and emoji look, but not ASCII.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]|(?<![^ -~])[\u200c\u200d\ufe00-\ufe0f]+|[\u200c\u200d]+$"
)


def clean_name(text: str) -> str:
    """Normalise a name, whichever way a system composes its accents."""
    if text.isascii():
        return text.replace("\0", "").strip()
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    return unicodedata.normalize("NFC", text).strip()


def clean_label(text: str) -> str:
    """Normalise a label: plain spaces and hyphens, and no invisible characters."""
    if not (text.isascii() and text.isprintable()):
        text = clean_name(re.sub("[\u2010\u2011]", "-", _INVISIBLE.sub("", text)))
    return " ".join(text.split())


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names so that 2 comes before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name)
        return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name

    return sorted(names, key=key)

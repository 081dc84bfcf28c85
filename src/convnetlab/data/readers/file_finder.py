"""Matching a table's cells to files, even if a cell omits folder or suffix or differs in case."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from convnetlab.data.readers.folder_contents import scan
from convnetlab.data.readers.listing import name_below
from convnetlab.data.readers.masks import find_masks
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.text import clean_label

Parts = tuple[str, ...]


class Cell(NamedTuple):
    """A table's file cell, with its row's label and its location for messages."""

    text: str
    label: str
    where: str


class _Match(NamedTuple):
    paths: list[Path]
    folder: Parts
    """The folder that the cell names."""
    dropped: Parts = ()
    """The start of a full path from another machine, which is not found here."""
    is_whole: bool = False
    """Whether the cell gives the file's whole path."""
    is_in_place: bool = False
    """Whether that is a full path, which holds on this machine."""


class FileMatch(NamedTuple):
    """The file that a cell refers to, or None if it is missing."""

    path: Path | None
    namesake: Path | None = None
    """A file that has the missing one's name, but does not lie where the other rows' files do."""


def find_files(folder: Path, cells: Sequence[Cell]) -> list[FileMatch]:
    """Find the file of each cell, unless it is missing.

    Another file may have a missing one's name, so a loose match must fit with the other rows'.
    """
    index = _Index(folder)
    possible = [index.match(cell.text) for cell in cells]
    matches = _drop_partial_matches(_drop_other_roots(possible))
    paths = [_single_file(m.paths, cell, folder) for cell, m in zip(cells, matches, strict=True)]
    rows = zip(cells, matches, paths, strict=True)
    strays = index.strays({path: cell.label for cell, m, path in rows if path and not m.is_whole})
    return [
        FileMatch(path)
        if path and path not in strays
        else FileMatch(None, next(iter(match.paths), None))
        for path, match in zip(paths, possible, strict=True)
    ]


def _single_file(paths: list[Path], cell: Cell, folder: Path) -> Path | None:
    if len(paths) > 1:
        masks = find_masks(paths)
        paths = [path for path in paths if path not in masks]
    if len(paths) > 1:
        options = some([name_below(folder, path) for path in paths])
        raise InputError(
            f"{cell.where}: '{cell.text}' could be any of {options}. Give its full path."
        )
    return paths[0] if paths else None


def _drop_other_roots(matches: list[_Match]) -> list[_Match]:
    """Drop the matches that strip more from a full path than other rows' matches do.

    If /old/cat/1.png is cat/1.png here, /old/cat/2.png is not any 2.png.
    """
    roots = {match.dropped for match in matches if match.paths and match.dropped}
    # Nor is it if the other files lie just where their full paths say.
    in_place = sum(match.is_in_place for match in matches)
    if in_place > sum(bool(match.paths and match.dropped) for match in matches):
        roots.add(())
    return [
        match._replace(paths=[])
        if any(match.dropped[:length] in roots for length in range(len(match.dropped)))
        else match
        for match in matches
    ]


def _drop_partial_matches(matches: list[_Match]) -> list[_Match]:
    """Drop the partial matches where most similar cells give a file's whole path.

    If cat/1.png lies just there, cat/2.png is not backup/cat/2.png.
    """

    def kind(match: _Match) -> tuple[bool, Parts]:
        return bool(match.folder), match.dropped

    votes = Counter((kind(match), match.is_whole) for match in matches if match.paths)
    return [
        match
        if match.is_whole or votes[kind(match), True] <= votes[kind(match), False]
        else match._replace(paths=[])
        for match in matches
    ]


class _Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def match(self, text: str) -> _Match:
        parts = _parts(text)
        if parts and os.path.isfile(path := self.folder / text):  # noqa: PTH113 - it never raises
            return _Match([path], parts[:-1], is_whole=True, is_in_place=Path(text).is_absolute())
        if Path(text).is_absolute() and parts[: len(self._own_parts)] == self._own_parts:
            paths = self._by_tail.get(("", *parts[len(self._own_parts) :]), [])
            return _Match(paths, parts[:-1], is_whole=True)
        is_foreign = re.match(r"/|[A-Za-z]:/", text)
        for start in range(len(parts) if is_foreign else 1):
            if paths := self._by_tail.get(parts[start:], []):
                whole = self._by_tail.get(("", *parts[start:]), [])
                return _Match(whole or paths, parts[:-1], parts[:start], bool(whole))
        return _Match([], parts[:-1])

    def strays(self, labels: dict[Path, str]) -> set[Path]:
        """Find the few loosely matched files whose folder is unlike those of all the others."""
        if not labels:
            return set()
        used, sizes = (Counter(path.parent for path in paths) for paths in (labels, self._images))
        places = Counter((path.parent, label) for path, label in labels.items())
        class_places = {
            (folder, label)
            for folder, label in places
            if clean_label(label).casefold() in _parts(name_below(self.folder, folder))
        }
        class_folders, labels_with_folder = (
            {folder for folder, _ in class_places},
            {label for _, label in class_places},
        )
        others = [path for path in labels if path.parent not in class_folders]
        usual = {label: folder for (folder, label), _ in reversed(places.most_common())}
        outside_class_folders = {path for path in others if labels[path] in labels_with_folder}
        among_unlisted = {path for path in others if 4 * used[path.parent] <= sizes[path.parent]}
        apart = {
            path
            for path, label in labels.items()
            if path.parent != usual[label] and used[path.parent] == 1
        }
        few = max(2, len(labels) // 20)
        for strays, most in ((outside_class_folders, few), (among_unlisted, few), (apart, 1)):
            if 0 < len(strays) <= min(most, len(labels) // 5):
                return strays
        return set()

    @cached_property
    def _own_parts(self) -> Parts:
        return _parts(self.folder.absolute().as_posix())

    @cached_property
    def _images(self) -> list[Path]:
        return scan(self.folder, with_output_images=True).images

    @cached_property
    def _by_tail(self) -> dict[Parts, list[Path]]:
        """The images by each tail of their path, with and without suffix. '' marks the root."""
        index = defaultdict(list)
        for path in self._images:
            *folders, name = "", *_parts(name_below(self.folder, path))
            for start in range(len(folders) + 1):
                for last in (name, name[: -len(path.suffix)]):
                    index[(*folders[start:], last)].append(path)
        return dict(index)


def _parts(text: str) -> Parts:
    return tuple(part for part in clean_label(text).casefold().split("/") if part not in {"", "."})

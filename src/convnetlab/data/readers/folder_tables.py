"""The reader of a folder of images and of its tables, which may give labels or groups."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from convnetlab.data.readers.folder_contents import Contents, scan
from convnetlab.data.readers.folders import read_class_folders
from convnetlab.data.readers.group_cells import check_blank_groups
from convnetlab.data.readers.listing import Example, Listing, name_below
from convnetlab.data.readers.masks import find_masks
from convnetlab.data.readers.spreadsheets import UnreadableTableError
from convnetlab.data.readers.tables import NoLabelsError, read_groups, read_table
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.text import clean_label

logger = logging.getLogger(__name__)

_MOST_TABLES_A_FOLDER = 20  # more are each about one image


def read_folder(
    folder: Path, columns: Mapping[str, str], known_classes: tuple[str, ...]
) -> Listing:
    """List a folder. Labels come from a top table, or else class folders; groups from any table."""
    contents, tables, unlabelled = scan(folder), {}, {}
    for path in (path for path in contents.tables if path.parent == folder):
        try:
            tables[path] = read_table(path, columns)
        except NoLabelsError as error:
            unlabelled[path] = error
    if len(tables) > 1:
        names = some([path.name for path in tables])
        raise InputError(f"{folder} holds several tables of labels. Give one of {names}.")
    named = [heading for heading in columns.values() if heading]
    no_such_table = InputError(f"{folder} holds no table with the columns {some(named)}.")
    if tables:
        [(path, listing)] = tables.items()
        by_folder = {} if named else _by_folder(folder, contents, known_classes)
        listing = _with_unlisted(_reconcile_with_folders(listing, by_folder, path), contents, path)
    elif columns.keys() - {"file", "group"}:
        raise no_such_table
    elif unlabelled and not _by_folder(folder, contents, known_classes):
        raise no_such_table if named else next(iter(unlabelled.values()))
    else:
        listing = read_class_folders(folder, contents, known_classes)

    others = [path for path in contents.tables if path not in tables]
    listing, used = _with_groups(listing, others, columns)
    if named and not (tables or used):
        raise no_such_table
    for path in () if tables else unlabelled.keys() - used:
        logger.warning(f"The folders give the classes, not this table. {unlabelled[path]}")
    return listing


def _by_folder(
    folder: Path, contents: Contents, known_classes: tuple[str, ...]
) -> dict[Path, Example]:
    """List the class folders' examples by path, or none if there are fewer than two classes."""
    with suppress(InputError):
        listing = read_class_folders(folder, contents, known_classes, warn=False)
        if len({example.label for example in listing.examples}) > 1:
            return _by_path(listing)
    return {}


def _reconcile_with_folders(
    listing: Listing, by_folder: dict[Path, Example], table: Path
) -> Listing:
    """Check that table and class folders agree on labels, and add the folders' splits if needed."""
    if not by_folder:
        return listing
    by_table = _by_path(listing)
    labels = [{p: clean_label(e.label) for p, e in by.items()} for by in (by_table, by_folder)]
    if labels[0] != labels[1]:
        raise InputError(
            f"{table.name} and the class folders in {table.parent} label the images differently. "
            f"To use the table, give {table}; to use the folders, move the table away."
        )
    if any(example.split for example in listing.examples):
        return listing
    examples = [example._replace(split=by_folder[path].split) for path, example in by_table.items()]
    return replace(listing, examples=examples)


def _with_unlisted(listing: Listing, contents: Contents, table: Path) -> Listing:
    """Add the folder's files that the table does not list to `skipped`."""
    listed, blank = _by_path(listing), {Path(name).stem for name in listing.skipped}
    unlisted = [path for path in contents.images if path not in listed]
    masks = find_masks(contents.images) if unlisted else {}
    reasons = {p: f"it is not in {table.name}" for p in unlisted if p.stem not in blank}
    reasons |= masks | contents.skipped
    skipped = {name_below(table.parent, p): why for p, why in reasons.items() if p not in listed}
    return replace(listing, skipped=listing.skipped | skipped)


def _with_groups(
    listing: Listing, tables: list[Path], columns: Mapping[str, str]
) -> tuple[Listing, set[Path]]:
    """Add groups to a listing that has none. Also return the tables that they came from."""
    if not tables or any(example.group for example in listing.examples):
        return listing, set()
    by_path, tables_per_folder = _by_path(listing), Counter(path.parent for path in tables)
    roles = {role: heading for role, heading in columns.items() if role in {"file", "group"}}
    groups, lines, used = dict[Path, str](), dict[str, str](), set()
    for table in (
        table for table in tables if tables_per_folder[table.parent] <= _MOST_TABLES_A_FOLDER
    ):
        for path, (group, line) in _groups_in(table, roles).items():
            if path in by_path:
                if groups.setdefault(path, group) != group:
                    raise InputError(f"{table}, {line}: another table gives {path} another group.")
                lines[by_path[path].name] = line
                used.add(table)
    pairs = {(group, by_path[path].label) for path, group in groups.items()}
    repeats_labels = len(pairs) == len(set(groups.values())) == len({label for _, label in pairs})
    if not groups or (repeats_labels and "group" not in columns):
        return listing, set()
    examples = [
        example._replace(group=groups.get(path) or None) for path, example in by_path.items()
    ]
    check_blank_groups(examples, lines, some(sorted({table.name for table in used})))
    return replace(listing, examples=examples), used


def _groups_in(table: Path, roles: Mapping[str, str]) -> dict[Path, tuple[str, str]]:
    try:
        return read_groups(table, roles)
    except UnreadableTableError as error:
        logger.warning(f"No groups are taken from this table. {error}")
    except NoLabelsError:
        pass
    return {}


def _by_path(listing: Listing) -> dict[Path, Example]:
    return dict(zip(listing.images, listing.examples, strict=True))

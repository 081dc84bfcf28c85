"""Choosing the reader for whatever the user points at."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from convnetlab.data import named
from convnetlab.data.arrays import list_arrays, read_named_arrays, read_npz
from convnetlab.data.folders import entries, read_class_folders
from convnetlab.data.imageset import ImageSet
from convnetlab.data.layouts import LAYOUTS, read_mat
from convnetlab.data.listing import Listing, clean_name
from convnetlab.data.tables import TABLE_SUFFIXES, NoLabelsError, read_table
from convnetlab.errors import InputError, some
from convnetlab.files import StrPath, as_path, is_path
from convnetlab.progress import quiet, warn

Source = StrPath | ImageSet | tuple[Any, Any] | Mapping[str, Any]
Columns = Mapping[str, str] | None


def source_name(source: Source) -> str:
    if not is_path(source):
        return "arrays"
    path = Path(os.path.normpath(as_path(source).absolute()))  # a link keeps its own name
    return clean_name(path.name if path.is_dir() else path.stem) or "data"


def read_source(source: Source, columns: Columns, known_classes: tuple[str, ...] = ()) -> Listing:
    if is_path(source):
        try:
            return _read_path(source, columns, known_classes)
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename or source}: {error.strerror}."
            ) from error
    if isinstance(source, ImageSet):
        return list_arrays({None: (source.images, source.labels)}, source.classes)
    if isinstance(source, Mapping):
        return read_named_arrays(source)
    if isinstance(source, tuple | list) and len(source) == 2:
        return list_arrays({None: (source[0], source[1])})
    raise InputError(
        f"Cannot use a {type(source).__name__} as data. Give a path, a data set's name, "
        "a pair (images, labels) or a dict of arrays."
    )


def _read_path(source: StrPath, columns: Columns, known_classes: tuple[str, ...]) -> Listing:
    path = as_path(source)
    suffix = path.suffix.lower()
    if not path.exists() and source not in named.NAMES:
        raise InputError(
            f"There is no file or folder {source}. Give a folder of images, a table of labels, "
            f"an .npz file, or one of {some(named.NAMES, 20)}."
        )
    if path.is_dir():
        return _read_folder(path, columns, known_classes)
    if suffix in TABLE_SUFFIXES:
        return read_table(path, columns)
    if columns:
        raise InputError(f"Columns were named, but {source} is not a table.")
    if not path.exists():
        return _read_named(str(source))
    if suffix == ".npz":
        return read_npz(path)
    if suffix == ".mat":
        return list_arrays({None: read_mat(path)})
    raise InputError(
        f"Cannot use {path} as data. Give a folder, or a .csv, .tsv, .xlsx, .npz or .mat file."
    )


def _read_named(name: str) -> Listing:
    if name == "digits":
        return named.read_digits()
    listing, classes = _read_folder(named.fetch(name), None, ()), named.DOWNLOADS[name].classes
    if not classes:
        return listing
    examples = [example._replace(label=classes[int(example.label)]) for example in listing.examples]
    return replace(listing, examples=examples, classes=classes)


def _read_folder(folder: Path, columns: Columns, known_classes: tuple[str, ...]) -> Listing:
    inside = entries(folder)
    wrapped = [path for path in inside if path.is_dir()]
    for candidate in [folder, *wrapped] if len(wrapped) == 1 else [folder]:
        for read_layout in LAYOUTS:
            if listing := read_layout(candidate):
                return listing
    tables, passed_over = {}, []
    for path in (path for path in inside if path.suffix.lower() in TABLE_SUFFIXES):
        try:
            tables[path.name] = read_table(path, columns)
        except NoLabelsError as error:
            passed_over.append(error)
    if columns and not tables:
        raise InputError(
            f"{folder} holds no table with the columns {some(list(columns.values()))}."
        )
    if not tables and passed_over and not _labels_by_folder(folder, known_classes):
        raise passed_over[0]
    if not tables:
        for reason in passed_over:
            warn(f"The folders give the classes, not this table. {reason}")
        return read_class_folders(folder, known_classes)
    if len(tables) > 1:
        raise InputError(
            f"{folder} holds several tables of labels. Give one of {some(list(tables))}."
        )
    [(name, table)] = tables.items()
    if not columns and _labels_by_folder(folder, known_classes) not in ({}, _labels(table)):
        raise InputError(
            f"{name} and the class folders in {folder} label the images differently. "
            f"To use the table, give {folder / name}; to use the folders, move the table away."
        )
    return table


def _labels_by_folder(folder: Path, known_classes: tuple[str, ...]) -> dict[Path, str]:
    """Empty unless the folders name two classes or more."""
    with suppress(InputError), quiet():
        labels = _labels(read_class_folders(folder, known_classes))
        if len(set(labels.values())) > 1:
            return labels
    return {}


def _labels(listing: Listing) -> dict[Path, str]:
    return {path: e.label for path, e in zip(listing.images, listing.examples, strict=True)}

"""Choosing the reader for whatever the user points at."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convnetlab.data import named
from convnetlab.data.arrays import list_arrays, read_named_arrays, read_npz
from convnetlab.data.contents import TABLE_SUFFIXES
from convnetlab.data.folders import entries
from convnetlab.data.foldertables import read_folder
from convnetlab.data.imageset import ImageSet
from convnetlab.data.labels import spellings
from convnetlab.data.layouts import LAYOUTS, read_mat
from convnetlab.data.listing import Listing, clean_name
from convnetlab.data.outputs import holds_only_outputs
from convnetlab.data.tables import read_table
from convnetlab.data.targets import check_classes, check_folder_names
from convnetlab.errors import InputError, some
from convnetlab.files import StrPath, as_path, is_path

Source = StrPath | ImageSet | tuple[Any, Any] | Mapping[str, Any]
Columns = Mapping[str, str] | None


def source_name(source: Source) -> str:
    if not is_path(source):
        return "arrays"
    path = Path(os.path.normpath(as_path(source).absolute()))  # a link keeps its own name
    return clean_name(path.name if path.is_dir() else path.stem) or "data"


def read_source(source: Source, columns: Columns, known_classes: tuple[str, ...] = ()) -> Listing:
    """List a source's examples. `known_classes` are those of the model that is to be scored."""
    listing = _respelled(_read(source, columns, known_classes), known_classes)
    if (heading := listing.label_heading) is not None and not known_classes:
        remedy = (
            f"add --column class={shlex.quote(heading)}"
            if heading
            else "list their names in a third array, 'classes', and give positions as labels"
        )
        check_classes((example.label for example in listing.examples), heading, remedy)
    elif not known_classes and isinstance(listing.images, list):
        check_folder_names(example.label for example in listing.examples)
    return listing


def _respelled(listing: Listing, known_classes: tuple[str, ...]) -> Listing:
    labels = [*listing.classes, *(example.label for example in listing.examples)]
    spelled = spellings(labels, known_classes)
    if all(old == new for old, new in spelled.items()):
        return listing
    examples = [example._replace(label=spelled[example.label]) for example in listing.examples]
    return replace(listing, examples=examples, classes=[spelled[name] for name in listing.classes])


def _read(source: Source, columns: Columns, known_classes: tuple[str, ...]) -> Listing:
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
        return read_named_arrays({"images": source[0], "labels": source[1]})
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
    if columns and any(columns.values()):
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
    wrapped = [path for path in entries(folder) if path.is_dir()]
    wrapped = [path for path in wrapped if len(wrapped) == 1 or not holds_only_outputs(path)]
    for candidate in [folder, *wrapped] if len(wrapped) == 1 else [folder]:
        for read_layout in LAYOUTS:
            if listing := read_layout(candidate):
                return listing
    return read_folder(folder, columns or {}, known_classes)

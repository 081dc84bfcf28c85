"""The table of readers, and the choice of one for a data source."""

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.data.readers import downloads
from convnetlab.data.readers.arrays import list_arrays, read_named_arrays, read_npz
from convnetlab.data.readers.folder_contents import TABLE_SUFFIXES
from convnetlab.data.readers.folder_tables import read_folder
from convnetlab.data.readers.folders import entries
from convnetlab.data.readers.label_checks import check_classes, check_folder_names
from convnetlab.data.readers.layouts import LAYOUTS, read_mat
from convnetlab.data.readers.listing import Listing
from convnetlab.data.readers.own_outputs import holds_only_outputs
from convnetlab.data.readers.tables import read_table
from convnetlab.tasks import task_for
from convnetlab.tasks.class_names import spellings
from convnetlab.tasks.single_label import SingleLabel
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.files import StrPath, as_path, is_path
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.text import clean_name

DataSource = StrPath | ImageSet | tuple[Any, Any] | Mapping[str, Any]
Columns = Mapping[str, str] | None


class ReadContext(NamedTuple):
    """The options that a reader may need beside its source."""

    columns: Columns = None
    known_classes: tuple[str, ...] = ()
    """Those of the model that is to be scored, if there is one."""
    progress: ProgressCallback = None


class Reader(NamedTuple):
    """A reader of one kind of source. Its functions get a `Path` for a path, or else the object."""

    read: Callable[[Any, ReadContext], Listing]
    suffixes: tuple[str, ...] = ()
    """Those of the files that it reads."""
    test: Callable[[Any], bool] = lambda source: False
    """Recognises any other source that it reads."""
    takes_columns: bool = False

    def accepts(self, source: Any) -> bool:
        is_own_file = isinstance(source, Path) and source.suffix.lower() in self.suffixes
        return is_own_file or self.test(source)


def source_name(source: DataSource | Splits) -> str:
    """Name a source, for titles and default folders."""
    if isinstance(source, Splits):
        return source.name
    if not is_path(source):
        return "arrays"
    path = Path(os.path.normpath(as_path(source).absolute()))  # a link keeps its own name
    return clean_name(path.name if path.is_dir() else path.stem) or "data"


def read_source(source: DataSource, context: ReadContext) -> Listing:
    """List a source's examples with the first of `READERS` that accepts it."""
    listing = _respelled(_read(source, context), context.known_classes)
    labels = [example.label for example in listing.examples]
    if context.known_classes or task_for(labels) is not SingleLabel:
        return listing
    if (heading := listing.label_heading) is not None:
        remedy = (
            f"add --column class={shlex.quote(heading)}"
            if heading
            else "list their names in a third array, 'classes', and give positions as labels"
        )
        check_classes(labels, heading, remedy)
    elif isinstance(listing.images, list):
        check_folder_names(labels)
    return listing


def _respelled(listing: Listing, known_classes: tuple[str, ...]) -> Listing:
    labels = [*listing.classes, *(example.label for example in listing.examples)]
    spelled = spellings(labels, known_classes)
    if all(old == new for old, new in spelled.items()):
        return listing
    examples = [example._replace(label=spelled[example.label]) for example in listing.examples]
    return replace(listing, examples=examples, classes=[spelled[name] for name in listing.classes])


def _read(source: DataSource, context: ReadContext) -> Listing:
    subject = as_path(source) if is_path(source) else source
    try:
        if isinstance(subject, Path) and not subject.exists() and source not in downloads.NAMES:
            raise InputError(
                f"There is no file or folder {source}. Give a folder of images, a table of labels, "
                f"an .npz file, or one of {some(downloads.NAMES, 20)}."
            )
        reader = next((reader for reader in READERS if reader.accepts(subject)), None)
        if reader is None:
            raise _unreadable(subject)
        if is_path(source) and any((context.columns or {}).values()) and not reader.takes_columns:
            raise InputError(f"Columns were named, but {source} is not a table.")
        return reader.read(subject, context)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror}.") from error


def _unreadable(source: object) -> InputError:
    if isinstance(source, Path):
        *others, last = (suffix for reader in READERS for suffix in reader.suffixes)
        return InputError(
            f"Cannot use {source} as data. Give a folder, or a {', '.join(others)} or {last} file."
        )
    return InputError(
        f"Cannot use a {type(source).__name__} as data. Give a path, a data set's name, "
        "a pair (images, labels) or a dict of arrays."
    )


def _read_named(name: Path, context: ReadContext) -> Listing:
    if name.name == "digits":
        return downloads.read_digits()
    listing = _read_folder(downloads.fetch(name.name, context.progress), ReadContext())
    if not (classes := downloads.DOWNLOADS[name.name].classes):
        return listing
    examples = [example._replace(label=classes[int(example.label)]) for example in listing.examples]
    return replace(listing, examples=examples, classes=classes)


def _read_folder(folder: Path, context: ReadContext) -> Listing:
    """Read a well-known layout, also from inside one wrapping folder; or else class folders."""
    wrapped = [path for path in entries(folder) if path.is_dir()]
    wrapped = [path for path in wrapped if len(wrapped) == 1 or not holds_only_outputs(path)]
    for candidate in [folder, *wrapped] if len(wrapped) == 1 else [folder]:
        for read_layout in LAYOUTS:
            if listing := read_layout(candidate):
                return listing
    return read_folder(folder, context.columns or {}, context.known_classes)


READERS = (
    Reader(_read_folder, test=lambda s: isinstance(s, Path) and s.is_dir(), takes_columns=True),
    Reader(_read_named, test=lambda s: isinstance(s, Path) and not s.exists()),
    Reader(
        lambda path, context: read_table(path, context.columns),
        tuple(sorted(TABLE_SUFFIXES)),
        takes_columns=True,
    ),
    Reader(lambda path, _: read_npz(path), (".npz",)),
    Reader(lambda path, _: list_arrays({None: read_mat(path)}), (".mat",)),
    Reader(
        lambda given, _: list_arrays({None: (given.images, given.labels)}, given.classes),
        test=lambda s: isinstance(s, ImageSet),
    ),
    Reader(lambda arrays, _: read_named_arrays(arrays), test=lambda s: isinstance(s, Mapping)),
    Reader(
        lambda pair, _: read_named_arrays({"images": pair[0], "labels": pair[1]}),
        test=lambda s: isinstance(s, tuple | list) and len(s) == 2,
    ),
)
"""The first that accepts a source reads it."""

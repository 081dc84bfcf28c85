"""The reader of class folders, with or without split folders above them."""

import logging
from pathlib import Path

from convnetlab.data.readers.folder_contents import Contents, scan
from convnetlab.data.readers.listing import Example, Listing, name_below, split_named
from convnetlab.data.readers.masks import find_masks
from convnetlab.utils.errors import InputError, some
from convnetlab.utils.files import is_clutter
from convnetlab.utils.text import clean_name

logger = logging.getLogger(__name__)


def entries(folder: Path) -> list[Path]:
    """List a folder's sorted entries, without system and hidden files."""
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def image_files(folder: Path) -> list[Path]:
    """List every image below a folder, in an order that is the same on every system."""
    return images_and_others(folder)[0]


def images_and_others(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    """List the images below a folder, and the skipped files, each with the reason."""
    contents = scan(folder, with_output_images=True)
    return contents.images, contents.skipped


def read_class_folders(
    root: Path, contents: Contents, known_classes: tuple[str, ...], *, warn: bool = True
) -> Listing:
    """List the images, labelled by their folders.

    `known_classes` tells a folder of one class from a folder that wraps the data set.
    """
    masks = find_masks(contents.images)
    paths = [path for path in contents.images if path not in masks]
    skipped = {name_below(root, path): why for path, why in (masks | contents.skipped).items()}
    if not paths:
        others = some([f"{name} ({why})" for name, why in skipped.items()], 1)
        remedy = f", only {others}" if others else ". Give a folder with a folder for each class"
        raise InputError(f"There are no images in {root}{remedy}.")
    depth = len(root.parts)
    path_parts = {path: tuple(map(clean_name, path.parts[depth:])) for path in paths}
    path_parts = _without_wrappers(path_parts, known_classes)
    splits = _split_folders(path_parts, known_classes, warn=warn)

    examples, files = [], []
    for path, parts in path_parts.items():
        name, below = "/".join(parts), parts[1:] if splits else parts
        if splits and parts[0] not in splits:
            skipped[name] = "it is outside the split folders"
        elif splits and len(below) > 2 and split_named(below[0]) == splits[parts[0]]:
            examples.append(Example(name, below[1], splits[parts[0]]))  # train/train/cat/a.jpg
            files.append(path)
        elif len(below) < 2:
            skipped[name] = "it is in no class folder"
        else:
            examples.append(Example(name, below[0], splits.get(parts[0])))
            files.append(path)
    if not examples:
        raise InputError(
            f"The images in {root} have no labels. Put them in a folder for each class, "
            "or give a CSV table of file names and labels."
        )
    if warn:
        _warn_of_odd_folders(root, paths, contents, examples if not splits else [])
    return Listing(examples, files, skipped=skipped)


def _warn_of_odd_folders(
    root: Path, paths: list[Path], contents: Contents, examples: list[Example]
) -> None:
    depth = len(root.parts)
    with_others = {path.parts[depth] for path in contents.skipped if path.parent != root}
    if unread := sorted(with_others.difference(path.parts[depth] for path in paths)):
        logger.warning(
            f"The folders {some(unread)} hold no images of a known format, so they are left out."
        )
    inner: dict[str, set[str]] = {example.label: set() for example in examples}
    for example in examples:
        inner[example.label].update(example.name.split("/")[1:-1][:1])
    if len(inner) > 1 and len(shared := set.intersection(*inner.values())) > 1:
        logger.warning(
            f"The classes are {some(list(inner))}, though each holds the folders "
            f"{some(sorted(shared))}. If those are the classes, name the outer ones train and test."
        )


PathParts = dict[Path, tuple[str, ...]]


def _without_wrappers(path_parts: PathParts, known_classes: tuple[str, ...]) -> PathParts:
    """Step into a lone folder that only holds the real ones, as unpacking an archive leaves."""
    tops = _top_folders(path_parts)
    inner = {path: parts[1:] for path, parts in path_parts.items() if len(parts) > 1}
    if len(tops) != 1 or not _top_folders(inner):
        return path_parts
    if tops[0] in known_classes or split_named(tops[0]):
        return path_parts
    return _without_wrappers(inner, known_classes)


def _split_folders(
    path_parts: PathParts, known_classes: tuple[str, ...], *, warn: bool
) -> dict[str, str]:
    """Map top folders to splits. A `train` that holds only images, not folders, is a class."""
    nesting = {parts[0] for parts in path_parts.values() if len(parts) > 2}
    tops = [top for top in _top_folders(path_parts) if top not in known_classes]
    splits = {top: split for top in tops if (split := split_named(top))}
    lone_kind = len(set(splits.values())) == 1 < len(tops)
    if lone_kind and not any(top.lower().startswith(kind[:3]) for top, kind in splits.items()):
        return {}  # `steam_train` beside `bus` is a class
    if len(splits) == len(tops) or nesting & splits.keys():
        return splits
    if warn and "train" in splits.values() and len(splits) > 1:
        logger.warning(
            f"The folders {some(list(splits))} hold no class folders, so they count as classes."
        )
    return {}


def _top_folders(path_parts: PathParts) -> list[str]:
    return sorted({parts[0] for parts in path_parts.values() if len(parts) > 1})

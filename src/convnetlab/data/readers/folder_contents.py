"""Sorting the files below a folder into images, tables and the rest."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from convnetlab.data.decoding.decode import DICOM_REASON, IMAGE_SUFFIXES
from convnetlab.data.readers.own_outputs import is_result_folder, output_images
from convnetlab.utils.files import is_clutter
from convnetlab.utils.text import clean_name

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")

_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)
_NON_DATA = re.compile(
    r"(read.?me|licen[cs]e|copying|copyright|notice|citation|changelog|authors|credits|attribution"
    r"|(md5|sha\d+)sums)s?([ _.-].*\.(txt|pdf)|\.\w+)?|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|cff|html?|py|ipynb|sh|toml|ya?ml|log|onnx|safetensors)"
)
_NON_DATA_BESIDE_FOLDERS = (".txt", ".json")


@dataclass
class Contents:
    """The files below a folder, by kind."""

    images: list[Path] = field(default_factory=list)
    """In an order that is the same on every system."""
    tables: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    """The other files that may be data, each with the reason."""


def scan(folder: Path, *, with_output_images: bool = False) -> Contents:
    """Sort the files below a folder, ignoring clutter, documentation and convnetlab's outputs.

    Output images count if there are no others or, with `with_output_images`, at the top level.
    """
    found, outputs = Contents(), Contents()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        if here != folder and is_result_folder([*folders, *files]):
            folders.clear()
            continue
        folders[:] = [
            name for name in folders if not is_clutter(name) and not _is_link_cycle(here / name)
        ]
        images = []
        for name in (name for name in files if not is_clutter(name)):
            if (lower := name.lower()).endswith(_IMAGE_ENDINGS):
                images.append(name)
            elif lower.endswith(TABLE_SUFFIXES):
                found.tables.append(here / name)
            elif not _is_non_data(lower, beside_folders=bool(folders) or here == folder):
                found.skipped[here / name] = _why_no_image(lower)
        output_names = (
            set() if with_output_images and here == folder else output_images(here, images)
        )
        found.images += [here / name for name in images if name not in output_names]
        outputs.images += [here / name for name in output_names]
        if len(output_names) < len(images) and here != folder:  # perhaps put there on purpose
            outputs.skipped |= {here / name: "convnetlab made it" for name in output_names}
    return Contents(
        sorted(found.images or outputs.images, key=lambda path: clean_name(path.as_posix())),
        sorted(found.tables),
        dict(sorted((found.skipped | outputs.skipped).items())),
    )


def _is_non_data(name: str, *, beside_folders: bool) -> bool:
    return bool(_NON_DATA.fullmatch(name)) or (
        beside_folders and name.endswith(_NON_DATA_BESIDE_FOLDERS)
    )


def _why_no_image(name: str) -> str:
    suffix = Path(name).suffix
    if suffix in {".dcm", ".dicom"}:
        return DICOM_REASON
    return f"{suffix} is no image format that can be read" if suffix else "its name has no suffix"


def _is_link_cycle(folder: Path) -> bool:
    return folder.is_symlink() and any(
        parent.resolve().is_relative_to(folder.resolve()) for parent in folder.absolute().parents
    )


def _raise(error: OSError) -> None:
    raise error

"""Recognising convnetlab's own output files, so that they are not read as data."""

import io
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from PIL.PngImagePlugin import putchunk

_MARK = b"Software\0convnetlab"
_HEADER_BYTES = 33  # a PNG's signature and its first chunk
_OUTPUT_NAME = re.compile(
    r"(.*-(gradient|loss|smoothgrad|integrated|gradcam|occlusion|check|adversarial|figure)"
    r"|class-model-\d+|accuracy-against-eps)\.png"
)
_DEFAULT_FOLDER = re.compile(r"(explanations|attacks)(-\d+)?")


def mark_as_output(png: bytes) -> bytes:
    """Add a text chunk to a PNG that says convnetlab made it, wherever it is moved."""
    putchunk(chunk := io.BytesIO(), b"tEXt", _MARK)
    return png[:_HEADER_BYTES] + chunk.getvalue() + png[_HEADER_BYTES:]


def output_images(folder: Path, names: Collection[str]) -> set[str]:
    """Find those of a folder's images that `explain`, `attack` or `fool` wrote."""
    likely = {name for name in names if _OUTPUT_NAME.fullmatch(name)}
    if len(likely) == len(names) and _DEFAULT_FOLDER.fullmatch(folder.name):
        return likely  # the first release left no mark
    fooled = {name.removesuffix("-figure.png") for name in likely}
    likely.update(name for name in names if name[:-4] in fooled)
    return {name for name in likely if _is_marked(folder / name)}


def is_result_folder(names: Collection[str]) -> bool:
    """Test whether a folder with these entries is a run or a study."""
    is_run = "run.json" in names and "model.safetensors" in names
    return is_run or "convnetlab-trials" in names or ".unfinished" in names


def holds_only_outputs(folder: Path, depth: int = 2) -> bool:
    """Test whether a folder is a run or a study, or holds only those or only output images."""
    names = [path.name for path in folder.iterdir()]
    if is_result_folder(names):
        return True
    inner = (folder / name for name in names)
    if depth > 1 and all(path.is_dir() and holds_only_outputs(path, depth - 1) for path in inner):
        return bool(names)
    return 0 < len(output_images(folder, names)) == len(names)


def _is_marked(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return b"tEXt" + _MARK in file.read(2 * _HEADER_BYTES)
    return False

"""The on-disk cache of decoded and split images.

A source has one current cache file: its pixels in the order of the splits, then NumPy arrays of
metadata, then the offset of those. An image file is identified by its path, size, inode and times
of change.
"""

import hashlib
import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from convnetlab.data import chunked
from convnetlab.data.decoding.bulk import CachedImages, Decoded
from convnetlab.data.decoding.decode import is_readable
from convnetlab.data.image_format import ImageFormat
from convnetlab.data.image_set import ID_COLUMNS, hash_pixels
from convnetlab.utils.cache import cache_folder, make_room, mark_used, size_limit
from convnetlab.utils.files import staged

_VERSION = 5  # raise it when decoding, splitting or this file's layout changes
_ROWS_VERIFIED = 8


@dataclass(frozen=True)
class SplitImages:
    """Decoded images in the order of the splits, with their ids. This is what the cache stores."""

    decoded: Decoded
    counts: list[int]
    rows: Tensor
    """Each image's position in the listing."""
    columns: dict[str, Tensor]
    """Of the `ID_COLUMNS`, at least the pixel_hashes."""
    grouping: str = ""


class ImageCache:
    """The cache entry of one source, for one set of decoding options."""

    def __init__(self, source: Path, options: object, paths: Sequence[Path], plan: object) -> None:
        """Look up the entry. `options` decide the pixels, and `plan` the rest of the splits."""
        self._folder = cache_folder() / "images"
        self._name = _digest(repr((_VERSION, source.resolve(), options))).hex()[:24]
        self._paths = paths
        self._stamps = np.frombuffer(b"".join(map(_stamp, paths)), "V16")
        self._key = hashlib.sha256(self._stamps.tobytes() + ascii(plan).encode()).hexdigest()
        self.current: SplitImages | None = None
        """The whole result, if nothing has changed."""
        self.reusable: CachedImages | None = None
        """Otherwise, the images of the files that have not changed."""
        unusable = (OSError, ValueError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile)
        if size_limit():
            with suppress(*unusable):
                self._read(max(self._files(), key=lambda path: path.stat().st_mtime_ns))

    def store(self, split_images: SplitImages, chunks: Iterable[Tensor]) -> SplitImages | None:
        """Store these pixels, and return them mapped; or None if the cache cannot take them."""
        decoded = split_images.decoded
        about = {
            "key": self._key,
            "counts": split_images.counts,
            "grouping": split_images.grouping,
            "format": decoded.format.model_dump(mode="json"),
            "unreadable": list(decoded.unreadable.items()),
        }
        columns: dict[str, Any] = {name: ids.numpy() for name, ids in split_images.columns.items()}
        rows = split_images.rows.numpy()
        columns |= {"rows": rows, "stamps": self._stamps[rows], "traits": decoded.metadata}
        np.savez(trailer := io.BytesIO(), about=np.bytes_(json.dumps(about)), **columns)
        # Windows can neither delete nor replace a file that is mapped, so each gets a new name.
        path = self._folder / f"{self._name}{uuid.uuid4().hex[:8]}.cache"
        with suppress(OSError):
            for outdated in self._files():
                with suppress(OSError):
                    outdated.unlink()
            if not make_room(decoded.images.nbytes + trailer.tell()):
                return None
            with staged(path) as temporary, temporary.open("wb") as file:
                chunked.write(chunks, file)
                file.write(trailer.getvalue() + file.tell().to_bytes(8))
            self._read(path)
        return self.current

    def _files(self) -> list[Path]:
        return list(self._folder.glob(f"{self._name}*.cache"))

    def _read(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._load(file)
        mark_used(path)

    def _load(self, file: IO[bytes]) -> None:
        file.seek(-8, os.SEEK_END)
        file.seek(min(int.from_bytes(file.read()), file.tell()))
        stored = dict(np.load(io.BytesIO(file.read()[:-8]), allow_pickle=False))
        about = json.loads(stored["about"].item())
        image_format = ImageFormat.model_validate(about["format"])
        like = torch.empty(0, image_format.channels, *image_format.size, dtype=torch.uint8)
        images = chunked.mapped(file, len(stored["rows"]), like)
        decoded = Decoded(images, stored["traits"], image_format, dict(about["unreadable"]))
        columns = {name: torch.from_numpy(stored[name]) for name in ID_COLUMNS if name in stored}
        order = torch.from_numpy(stored["rows"])
        found = SplitImages(decoded, about["counts"], order, columns, about["grouping"])
        sample_rows = torch.linspace(0, len(images) - 1, _ROWS_VERIFIED, dtype=torch.float64).long()
        if not hash_pixels(chunked.gather(images, sample_rows)).equal(
            columns["pixel_hashes"][sample_rows]
        ):
            return
        # A file may have failed for a passing cause, such as a network drive that dropped out.
        failed = (self._paths[row] for row in decoded.unreadable)
        if about["key"] == self._key and not any(
            is_readable(path, image_format) for path in failed
        ):
            self.current = found
            return
        before = {stamp: row for row, stamp in enumerate(stored["stamps"].tolist())}
        rows = {n: before[s] for n, s in enumerate(self._stamps.tolist()) if s in before}
        self.reusable = CachedImages(replace(decoded, unreadable={}), rows)


def _stamp(path: Path) -> bytes:
    try:
        stat = path.stat()
    except OSError:
        return bytes(16)
    return _digest(f"{path}{stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns}")


def _digest(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:16]

"""Data sets by name, downloaded once into the user's cache."""

import hashlib
import http.client
import logging
import shutil
import tarfile
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from convnetlab.data.readers.arrays import list_arrays
from convnetlab.data.readers.listing import Listing
from convnetlab.utils.cache import cache_folder
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import staged
from convnetlab.utils.progress import ProgressCallback, track

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """The location, files and checksums of a named data set."""

    base_url: str
    files: dict[str, str]
    """Each file's name and the MD5 checksum that is published for it."""
    unpacks_to: str = ""
    """The folder inside the archive, if the file is one."""
    classes: tuple[str, ...] = ()
    """Names for the labels 0, 1, ..., where the files have none."""


def _idx_files(*checksums: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = (f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds)
    return dict(zip(names, checksums, strict=True))


DOWNLOADS = {
    "svhn": Download(
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
        },
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        unpacks_to="cifar-10-batches-bin",
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
        unpacks_to="cifar-100-binary",
    ),
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Download(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        classes=(
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "tiny-imagenet": Download(
        "http://cs231n.stanford.edu/",
        {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
        unpacks_to="tiny-imagenet-200",
    ),
}
NAMES = ("digits", *DOWNLOADS)


def read_digits() -> Listing:
    """Read the 1,797 handwritten digits that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return list_arrays({None: (digits.images / 16, digits.target)})


def fetch(name: str, progress: ProgressCallback = None) -> Path:
    """Download any missing files of a named data set, and return its folder."""
    download, folder = DOWNLOADS[name], cache_folder() / "datasets" / name
    unpacked = folder / download.unpacks_to
    if download.unpacks_to and unpacked.is_dir():
        return unpacked
    for file, checksum in download.files.items():
        path = folder / file
        if not path.exists():
            try:
                _download(download.base_url + file, path, checksum, progress)
            except (OSError, http.client.HTTPException) as error:
                urls = "".join(f"\n  {download.base_url}{file}" for file in download.files)
                raise InputError(
                    f"Cannot download {name} ({error}). Put these files in {folder}:{urls}"
                ) from error
        elif _md5(path) != checksum:
            raise InputError(f"{path} has the wrong checksum. Delete it, and it is fetched again.")
        if download.unpacks_to:
            with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
                # Filters came with Python 3.11.4. Before it, the checksum alone has to vouch.
                can_filter = path.suffix != ".zip" and hasattr(tarfile, "data_filter")
                options = {"filter": "data"} if can_filter else {}
                shutil.unpack_archive(path, scratch, **options)  # type: ignore[arg-type]
                Path(scratch, download.unpacks_to).rename(unpacked)
    return unpacked


def _download(url: str, path: Path, checksum: str, progress: ProgressCallback) -> None:
    logger.info(f"Downloading {url}")
    with staged(path) as temporary:
        with (
            urllib.request.urlopen(url, timeout=30) as response,
            temporary.open("wb") as file,
            track(progress, path.name, response.length) as advance,
        ):
            while chunk := response.read(1 << 18):
                advance(file.write(chunk))
        if _md5(temporary) != checksum:
            raise OSError(f"{path.name} arrived with the wrong checksum")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()

"""A frozen net's features, computed once for each picture and kept in the cache."""

import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from convnetlab import clock, progress
from convnetlab.cache import cache_folder, make_room, mark_used, size_limit
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.data.mapped import chosen_portions, collect, gather
from convnetlab.device import Hardware
from convnetlab.files import staged
from convnetlab.nets.parameters import digest_of
from convnetlab.nets.sources import Transferred

_IMAGES_A_FILE = 256
_LARGEST_BATCH_ON_A_CPU = 32


def features_of(model: Classifier, net: Transferred, images: ImageSet) -> Tensor:
    """(N, width). They are the same whether they are computed now or found in the cache."""
    if not len(images):
        return torch.empty(0, len(net.mean))
    hardware = Hardware.on(model.temperature.device)
    key = digest_of(
        net.features, model.format, model.framing, images.images.shape[1:], str(hardware)
    )
    folder = cache_folder() / "features" / key
    missing = {fingerprint: row for row, fingerprint in enumerate(images.fingerprints.tolist())}
    count, places = len(missing), dict[int, int]()

    def parts() -> Iterator[Tensor]:
        for source in (_stored, _computed):
            for fingerprints, features in source(folder, missing, model, net, images):
                for fingerprint in fingerprints:
                    places[fingerprint] = len(places)
                    del missing[fingerprint]
                yield features

    found = collect(parts(), count)
    rows = torch.tensor([places[fingerprint] for fingerprint in images.fingerprints.tolist()])
    return collect(chosen_portions(found, rows), len(rows))


Found = Iterator[tuple[list[int], Tensor]]


def _stored(folder: Path, missing: dict[int, int], *_: object) -> Found:
    for path in sorted(folder.glob("*.cache")) if size_limit() else ():
        with (
            suppress(OSError, SafetensorError, LookupError, TypeError),
            safe_open(path, "pt") as file,
        ):
            fingerprints = file.get_tensor("fingerprints")
            rows = {key: row for row, key in enumerate(fingerprints.tolist()) if key in missing}
            if rows:
                features = file.get_tensor("features")
                if _checksum(fingerprints, features) == file.metadata()["checksum"]:
                    mark_used(path)
                    yield list(rows), features[list(rows.values())]


def _computed(
    folder: Path, missing: dict[int, int], model: Classifier, net: Transferred, images: ImageSet
) -> Found:
    if not missing:
        return
    hardware = Hardware.on(model.temperature.device)
    size = hardware.batch_size(model.framing.size)
    size = min(size, _LARGEST_BATCH_ON_A_CPU if hardware.device.type == "cpu" else _IMAGES_A_FILE)
    extract, pace = model.fast(_Extractor(model, net)), clock.Pace(len(missing))
    with progress.bar("Computing features", len(missing)) as advance:
        for rows in torch.tensor(list(missing.values())).split(_IMAGES_A_FILE):
            parts = []
            for some in rows.split(size):
                # Rounding can depend on a batch's size, so every batch is filled up.
                batch = gather(images.images, some[torch.arange(size) % len(some)])
                parts.append(model.sweep(extract, batch)[: len(some)])
                advance(len(some))
                pace(len(some))
            _store(folder, images.fingerprints[rows], features := torch.cat(parts))
            yield images.fingerprints[rows].tolist(), features


class _Extractor(nn.Module):
    def __init__(self, model: Classifier, net: Transferred) -> None:
        super().__init__()
        self.viewer = Classifier(nn.Identity(), (), model.format, model.framing)
        self.features = net.features

    def forward(self, pixels: Tensor) -> Tensor:
        return self.features(self.viewer.views(pixels)[0])


def _store(folder: Path, fingerprints: Tensor, features: Tensor) -> None:
    tensors = {"fingerprints": fingerprints, "features": features}
    content = safetensors.torch.save(tensors, {"checksum": _checksum(fingerprints, features)})
    with suppress(OSError):  # the cache only saves time
        if make_room(len(content)):
            with staged(folder / f"{uuid.uuid4().hex}.cache") as temporary:
                temporary.write_bytes(content)


def _checksum(fingerprints: Tensor, features: Tensor) -> str:
    return str(zlib.crc32(features.numpy().data, zlib.crc32(fingerprints.numpy().data)))

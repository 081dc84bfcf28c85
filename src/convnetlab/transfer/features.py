"""A frozen net's features, computed once for each picture and kept in the cache."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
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
from convnetlab.tensorfiles import UNREADABLE, read_tensors, tensor_bytes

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
        with suppress(*UNREADABLE):
            with safe_open(path, "pt") as file:  # a glance, since most files may be of other images
                is_of_use = not missing.keys().isdisjoint(file.get_tensor("fingerprints").tolist())
            if is_of_use:
                stored = read_tensors(path).tensors
                keys = stored["fingerprints"].tolist()
                rows = {key: row for row, key in enumerate(keys) if key in missing}
                mark_used(path)
                yield list(rows), stored["features"][list(rows.values())]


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
    content = tensor_bytes({"fingerprints": fingerprints, "features": features})
    with suppress(OSError):  # the cache only saves time
        if make_room(len(content)):
            with staged(folder / f"{uuid.uuid4().hex}.cache") as temporary:
                temporary.write_bytes(content)

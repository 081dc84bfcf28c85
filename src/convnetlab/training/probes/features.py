"""A frozen net's features, computed once for each picture and kept in the cache."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from convnetlab.data.chunked import collect, gather, gather_chunks
from convnetlab.data.image_set import ImageSet
from convnetlab.models.backbones.base import find_transfer_net
from convnetlab.models.classifier import Classifier
from convnetlab.models.modules import digest_of
from convnetlab.training.context import RunContext
from convnetlab.utils.cache import cache_folder, make_room, mark_used, size_limit
from convnetlab.utils.deadline import Pace
from convnetlab.utils.device import Hardware
from convnetlab.utils.files import staged
from convnetlab.utils.progress import track
from convnetlab.utils.tensor_files import UNREADABLE, read_tensors, tensor_bytes

_IMAGES_PER_FILE = 256
_LARGEST_BATCH_ON_A_CPU = 32


_FeatureChunks = Iterator[tuple[list[int], Tensor]]
"""Some pixel hashes at a time, with their images' features."""


def frozen_features(model: Classifier, images: ImageSet, context: RunContext) -> Tensor:
    """Get the features (N, width) of the model's backbone, from the cache or by computing them."""
    net = find_transfer_net(model)
    if not len(images):
        return torch.empty(0, len(net.mean))
    hardware = Hardware.on(model.device)
    key = digest_of(
        net.features,
        model.format,
        model.view_config,
        images.images.shape[1:],
        str(hardware),
        version("convnetlab"),
    )
    folder, hashes = cache_folder() / "features" / key, images.pixel_hashes.tolist()
    missing = {pixel_hash: row for row, pixel_hash in enumerate(hashes)}
    count, places = len(missing), dict[int, int]()

    def parts() -> Iterator[Tensor]:
        cached = _read_cached(folder, missing)
        computed = _compute_and_cache(folder, missing, model, images, context)
        for found_hashes, features in chain(cached, computed):
            for pixel_hash in found_hashes:
                places[pixel_hash] = len(places)
                del missing[pixel_hash]
            yield features

    found = collect(parts(), count)
    rows = torch.tensor([places[pixel_hash] for pixel_hash in hashes])
    return collect(gather_chunks(found, rows), len(rows))


def logits_with_cache(
    model: Classifier, probes: Iterable[Classifier], images: ImageSet, context: RunContext
) -> Tensor:
    """Compute a model's logits, with the features of the `probes` in it by way of the cache."""
    cached: dict[nn.Module, Tensor] = {
        find_transfer_net(probe).features: frozen_features(probe, images, context)
        for probe in probes
    }
    return model.predictor(context.progress).logits(images.images, cached)


def _read_cached(folder: Path, missing: dict[int, int]) -> _FeatureChunks:
    """Yield the features of the missing images that the cache holds."""
    for path in sorted(folder.glob("*.cache")) if size_limit() else ():
        with suppress(*UNREADABLE):
            with safe_open(path, "pt") as file:  # hashes first: most files may be of other images
                is_of_use = not missing.keys().isdisjoint(file.get_tensor("pixel_hashes").tolist())
            if is_of_use:
                stored = read_tensors(path).tensors
                keys = stored["pixel_hashes"].tolist()
                rows = {key: row for row, key in enumerate(keys) if key in missing}
                mark_used(path)
                yield list(rows), stored["features"][list(rows.values())]


def _compute_and_cache(
    folder: Path, missing: dict[int, int], model: Classifier, images: ImageSet, context: RunContext
) -> _FeatureChunks:
    """Compute, store and yield the features of the images that are still missing."""
    if not missing:
        return
    extractor = replace(model.predictor(), module=_Extractor(model)).optimised()
    has_maps = find_transfer_net(model).features.keeps_maps
    most = _LARGEST_BATCH_ON_A_CPU if model.device.type == "cpu" else _IMAGES_PER_FILE
    size, pace = min(extractor.batch_size, most), Pace(context.deadline, len(missing))
    with track(context.progress, "Computing features", len(missing)) as advance:
        for rows in torch.tensor(list(missing.values())).split(_IMAGES_PER_FILE):
            parts = []
            for some in rows.split(size):
                # Rounding can depend on a batch's size, so every batch is filled up.
                batch = gather(images.images, some[torch.arange(size) % len(some)])
                parts.append(extractor.predict_batches(batch)[: len(some)])
                advance(len(some))
                pace(len(some))
            features = torch.cat(parts)
            features = features.half() if has_maps else features  # maps are large
            _store(folder, images.pixel_hashes[rows], features)
            yield images.pixel_hashes[rows].tolist(), features


class _Extractor(nn.Module):
    """A probe without its head: from pixels to features."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.viewer = Classifier(nn.Identity(), model.task, model.format, model.view_config)
        self.features = find_transfer_net(model).features

    def forward(self, pixels: Tensor) -> Tensor:
        return self.features(self.viewer.views(pixels)[0])


def _store(folder: Path, pixel_hashes: Tensor, features: Tensor) -> None:
    content = tensor_bytes({"pixel_hashes": pixel_hashes, "features": features})
    with suppress(OSError):  # the cache only saves time
        if make_room(len(content)):
            with staged(folder / f"{uuid.uuid4().hex}.cache") as temporary:
                temporary.write_bytes(content)

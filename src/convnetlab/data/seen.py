"""Hashes and sketches of the images that a model was made with, for detecting leaks later."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.data.grouping.graph import first_rows, nearest
from convnetlab.data.grouping.sketches import FINE, turned
from convnetlab.data.image_set import ImageSet, hash_pixels, hash_rows
from convnetlab.utils.pixels import as_bytes, as_float, with_channels

_SKETCH_LENGTH = (FINE + 1) * (FINE + 2) // 2 - 1
_NEIGHBOURS, _BASELINE_RANK, _SAMPLE = 10, 4, 1000
_LEAST_SIMILARITY, _SHARE_OF_BASELINE = 0.96, 0.15

_no_rows = partial(torch.empty, 0, dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class Seen:
    """A record of the images that a model was made with, by which to recognise them and copies."""

    hashes: Tensor = field(default_factory=_no_rows)
    """The images' ids, pixel_hashes and subject ids."""
    sketches: Tensor = field(
        default_factory=lambda: torch.empty(0, _SKETCH_LENGTH, dtype=torch.int8)
    )
    groups: Tensor = field(default_factory=_no_rows)
    """The group of each sketch."""
    test_ids: Tensor = field(default_factory=_no_rows)
    """The run's own test images, which have been compared with the seen ones in full."""
    test_groups: Tensor = field(default_factory=_no_rows)
    """The group of each test image."""

    @classmethod
    def of(cls, images: ImageSet) -> Self:
        """Record the hashes, sketches and groups of these images."""
        hashes = torch.cat([images.ids, images.pixel_hashes, images.subject_ids]).unique()
        rows = images.sketches.any(1)
        return cls(hashes, images.sketches[rows], images.group_ids[rows])

    @classmethod
    def union(cls, parts: Iterable["Seen | None"]) -> Self:
        """Merge several records. The result has no test images."""
        records = [Seen(), *(part for part in parts if part)]
        sketches = torch.cat([part.sketches for part in records])
        groups = torch.cat([part.groups for part in records])
        # Runs on the same data hold the same sketches, which would shrink the baselines.
        is_new = first_rows(hash_rows(sketches.numpy())) == torch.arange(len(sketches))
        hashes = torch.cat([part.hashes for part in records]).unique()
        return cls(hashes, sketches[is_new], groups[is_new])

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a run stores, by their stored names."""
        return {f"seen_{name}": getattr(self, name) for name in ("hashes", "sketches", "groups")}

    def holds(self, images: ImageSet, channels: int | None = None) -> Tensor:
        """Mark exact matches of seen images. `channels` is what those had, if it may differ."""
        pixel_hashes = images.pixel_hashes
        if channels and channels != images.images.shape[1]:
            parts = (with_channels(as_float(part), channels) for part in chunks(images.images))
            pixel_hashes = hash_pixels(collect(map(as_bytes, parts), len(images)))
        return torch.isin(images.ids, self.hashes) | torch.isin(pixel_hashes, self.hashes)

    def recognises(self, images: ImageSet, channels: int | None = None) -> Tensor:
        """Mark the images that it `holds`, their copies, and the others of their groups."""
        is_seen = self.holds(images, channels) | torch.isin(images.subject_ids, self.hashes)
        is_cleared = torch.isin(images.ids, self.test_ids) & ~is_seen
        rows = (~is_seen & ~is_cleared).nonzero()[:, 0]
        if len(rows) and len(self.sketches):
            is_seen[rows] = self._has_near(images.sketches[rows])
        return torch.isin(images.group_ids, images.group_ids[is_seen]) & ~is_cleared

    def groups_of(self, images: ImageSet) -> Tensor:
        """Return the run's group ids if these are its test images, or else the images' own."""
        if not torch.isin(images.ids, self.test_ids).all():
            return images.group_ids
        ids, order = self.test_ids.sort()
        return self.test_groups[order[torch.searchsorted(ids, images.ids.contiguous())]]

    def _has_near(self, others: Tensor) -> Tensor:
        """Mark the sketches that are nearer to one of its own than those are to each other."""
        sketches = F.normalize(self.sketches.float(), eps=127)
        limit = min(1 - _LEAST_SIMILARITY, self._distance_between_groups(sketches) / 2)
        found = []
        for part in F.normalize(others.float(), eps=127).split(2**14):
            similarities, rows = nearest(turned(part).flatten(0, 1), sketches, _NEIGHBOURS)
            is_other = self._in_other_group(rows, rows[:, 0])
            is_near = is_other & (is_other.cumsum(1) <= _BASELINE_RANK)
            baseline = 1 - similarities.where(is_near, 1).amin(1).where(is_near.any(1), 0)
            allowed = (_SHARE_OF_BASELINE * baseline).clamp(max=limit).view(len(part), -1)
            allowed[:, 1:] /= 2  # seven more chances to match by luck
            found.append((1 - similarities[:, 0].view_as(allowed) < allowed).any(1))
        return torch.cat(found)

    def _distance_between_groups(self, sketches: Tensor) -> float:
        """Estimate the 5% quantile of the distance to the nearest image of another group."""
        sample = torch.arange(0, len(sketches), 1 + len(sketches) // _SAMPLE)
        similarities, rows = nearest(sketches[sample], sketches, _NEIGHBOURS)
        distances = 1 - similarities.where(self._in_other_group(rows, sample), 0).amax(1)
        return distances.quantile(0.05).item()

    def _in_other_group(self, neighbours: Tensor, own: Tensor) -> Tensor:
        return (self.groups[neighbours] != self.groups[own, None]) & (neighbours >= 0)

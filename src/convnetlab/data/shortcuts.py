"""Shortcuts: classes that can be told without looking at the subject."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from convnetlab.data.chunked import chunks
from convnetlab.data.image_set import ImageSet
from convnetlab.utils.pixels import as_float

_LEAST_GROUPS, _NEIGHBOURS = 10, 5
_LEAST_CORRELATION = 0.85
_BORDER_SHARE = 0.04


class Shortcut(NamedTuple):
    """A class that one cue gives away."""

    label: str
    cue: str
    recall: float
    precision: float


def find_shortcuts(images: ImageSet, file_sizes: Tensor | None) -> Iterator[Shortcut]:
    """Test each cue with its nearest neighbours in other groups. `file_sizes` is (N, 2), in pixels.

    The work grows with the square of the number of images.
    """
    parts = [_cues(as_float(part)) for part in chunks(images.images)]
    cues = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    if file_sizes is not None:
        cues["size"] = file_sizes.log()
    classes = images.strata
    members = (classes[:, None] == torch.arange(len(images.classes))).float()
    for cue, values in cues.items():
        guesses = _guess(values, members, images.group_ids)
        for position, label in enumerate(images.classes):
            truth, guess = classes == position, guesses[:, position]
            if (
                min(len(images.group_ids[rows].unique()) for rows in (truth, ~truth))
                < _LEAST_GROUPS
            ):
                continue
            if torch.stack([truth, guess]).float().corrcoef()[0, 1] >= _LEAST_CORRELATION:
                hits = float((truth & guess).sum())
                yield Shortcut(label, cue, hits / int(truth.sum()), hits / int(guess.sum()))


def _cues(pixels: Tensor) -> dict[str, Tensor]:
    rows, columns = (max(1, round(_BORDER_SHARE * side)) for side in pixels.shape[2:])
    strips = (
        pixels[:, :, :rows],
        pixels[:, :, -rows:],
        pixels[..., :columns],
        pixels[..., -columns:],
    )
    border = torch.cat([strip.flatten(2) for strip in strips], 2)
    return {
        "brightness": pixels.mean((1, 2, 3))[:, None],
        "border": torch.cat([border.mean(2), border.std(2).mean(1, keepdim=True)], 1),
    }


def _guess(values: Tensor, members: Tensor, groups: Tensor) -> Tensor:
    """Mark the class, if any, of most of each image's neighbours. Equally near ones all vote."""
    values = values / values.std(0, correction=0).clamp_min(1e-6)
    distances = torch.cdist(values, values, compute_mode="donot_use_mm_for_euclid_dist")
    distances[groups[:, None] == groups] = torch.inf
    reach = distances.kthvalue(min(_NEIGHBOURS, len(values)), keepdim=True).values
    voters = (distances <= reach).float()
    return voters @ members > voters.sum(1, keepdim=True) / 2

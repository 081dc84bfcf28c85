"""Sketches: small DCT descriptors that are robust to resizing, compression and brightness."""

from math import cos, radians, sin

import torch
import torch.nn.functional as F
from torch import Tensor

from convnetlab.data.chunked import chunks, collect
from convnetlab.utils.pixels import Size, resize, size_of

SIDE = 32
SMALLEST_SIDE = 16
"""Below this, different images are too often alike to call them copies."""

COARSE, FINE = 7, 11
"""The highest frequency of a sketch: for searching, and for telling look-alikes apart.

Runs store the fine ones, so a change to how they are made needs a new format version.
"""

_LEAST_CONTRAST = 1  # in grey levels. A blanker image is like no other.


def miniatures(images: Tensor) -> Tensor:
    """Shrink uint8 images to at most 32 pixels a side."""
    size = min(SIDE, images.shape[2]), min(SIDE, images.shape[3])
    if size == size_of(images):
        return images
    return collect((resize(part, size) for part in chunks(images)), len(images))


def sketch(images: Tensor, highest: int = COARSE, views: Tensor | None = None) -> Tensor:
    """Compute unit vectors of cosine coefficients: (N, D), or (N, V, D) for several `views`."""
    basis = _cosine_basis(size_of(images), highest, IDENTITY[None] if views is None else views)
    parts = (grey(part).flatten(1) @ basis.flatten(0, 1).T for part in images.split(1024))
    found = torch.cat(list(parts)).unflatten(1, basis.shape[:2])
    return F.normalize(found[:, 0] if views is None else found, dim=-1, eps=_LEAST_CONTRAST)


def stored_sketch(images: Tensor) -> Tensor:
    """Compute fine sketches of miniatures, as int8. Those of too small images are zero."""
    sketches = sketch(images, FINE) * (min(size_of(images)) >= SMALLEST_SIDE)
    scaled = F.normalize(sketches, p=torch.inf) * 127 * sketches.norm(dim=1, keepdim=True)
    return scaled.round().char()


def turned(sketches: Tensor) -> Tensor:
    """Expand fine sketches to those of all quarter turns and mirror images, (N, 8, D)."""
    down, across = _frequencies(FINE)
    transposed = torch.arange(len(down)) + across - down
    signs = torch.stack([(-1) ** power for power in (0 * down, across, down, down + across)])
    return torch.cat([own[:, None] * signs for own in (sketches, sketches[:, transposed])], 1)


def colour_sketch(images: Tensor) -> Tensor:
    """Join the coarse sketches of the channels into one unit vector."""
    basis = _cosine_basis(size_of(images), COARSE, IDENTITY[None])[0]
    parts = (part.flatten(2).float().contiguous() @ basis.T for part in images.split(1024))
    return F.normalize(torch.cat(list(parts)).flatten(1), eps=_LEAST_CONTRAST)


def grey(images: Tensor) -> Tensor:
    """Average the channels. A change of hue alters their mean less than it does luminance."""
    return sum(images.split(1, 1), torch.zeros(1)) / images.shape[1]


def view(zoom: float = 1, x: float = 0, y: float = 0, degrees: float = 0) -> Tensor:
    """Describe a window on an image by the (2, 3) matrix that `affine_grid` takes."""
    along, across = zoom * cos(radians(degrees)), zoom * sin(radians(degrees))
    return torch.tensor([[along, -across, x], [across, along, y]])


def mirrored(views: Tensor) -> Tensor:
    return views * torch.tensor([-1, 1, 1])


IDENTITY = view()
TURNS = torch.stack([view(degrees=90 * quarters) for quarters in range(4)])
TURNS = torch.cat([TURNS, mirrored(TURNS)])
"""The image itself, its quarter turns, and their mirror images."""


def _frequencies(highest: int) -> Tensor:
    """List each coefficient's vertical and horizontal frequency, (2, D)."""
    return torch.tensor(
        [(k, total - k) for total in range(1, highest + 1) for k in range(total + 1)]
    ).T


def _cosine_basis(size: Size, highest: int, views: Tensor) -> Tensor:
    """Build the cosine basis of each view's window, as weights on the image: (V, D, pixels)."""
    places = F.affine_grid(IDENTITY[None], [1, 1, *size], align_corners=False).flatten(0, 2)
    inside = (views[:, :, :2].inverse() @ (places.T - views[:, :, 2:])).flip(1)  # (V, y and x, P)
    window = ((1 - inside.abs()) * min(size) / 2 + 0.5).clamp(0, 1).prod(1, keepdim=True)
    window /= window.sum(2, keepdim=True)
    cosines = (torch.arange(highest + 1)[:, None] * (inside[:, :, None] + 1) * torch.pi / 2).cos()
    down, across = _frequencies(highest)
    basis = cosines[:, 0, down] * cosines[:, 1, across]
    basis -= (basis * window).sum(2, keepdim=True)
    # Photos are mostly low frequencies, in which unrelated ones often agree.
    return basis * window * (down.square() + across.square()).pow(0.4)[:, None]

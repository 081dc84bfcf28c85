"""Tensors and figures as data URLs."""

import base64
import io
from typing import Any

import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from convnetlab.utils.pixels import as_bytes

_MAX_LOSSLESS_SIDE, _MAX_SHOWN_SIDE = 36, 320


def figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "convnetlab"}):
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return _url("image/svg+xml", buffer.getvalue())


def image_url(image: Tensor) -> str:
    return _url("image/png", png(image))


def compact_url(image: Tensor) -> str:
    """Encode an image as a small JPEG data URL, or as PNG if so tiny that each pixel shows."""
    if max(image.shape[1:]) <= _MAX_LOSSLESS_SIDE:
        return image_url(image)
    picture, buffer = _to_pil(image), io.BytesIO()
    picture.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
    picture.save(buffer, "JPEG", quality=85)
    return _url("image/jpeg", buffer.getvalue())


def png(image: Tensor) -> bytes:
    """Encode an image (C, H, W), of bytes or in [0, 1], as a PNG file."""
    buffer = io.BytesIO()
    _to_pil(image).save(buffer, "PNG")
    return buffer.getvalue()


def enlarged(image: Tensor) -> Tensor:
    """Enlarge a small image by repeating whole pixels."""
    times = max(1, 256 // max(image.shape[1:]))
    return image.repeat_interleave(times, 1).repeat_interleave(times, 2)


def filter_urls(filters: list[Any]) -> list[str]:
    """Encode filters as data URLs. Zero is mid-grey, and each filter is scaled on its own."""
    weights = (torch.tensor(one) for one in filters if len(one) in {1, 3})
    return [image_url(0.5 + one / (2 * one.abs().max() + 1e-9)) for one in weights]


def _to_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(as_bytes(image).permute(1, 2, 0).squeeze(2).numpy())


def _url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

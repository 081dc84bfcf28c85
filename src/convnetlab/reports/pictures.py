"""Tensors and figures as data URLs."""

import base64
import io
from typing import Any

import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from convnetlab.pixels import as_bytes


def figure_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "convnetlab"}):
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return _url("image/svg+xml", buffer)


def image_url(image: Tensor) -> str:
    """An image (C, H, W), of bytes or in [0, 1]."""
    buffer = io.BytesIO()
    Image.fromarray(as_bytes(image).expand(3, -1, -1).permute(1, 2, 0).numpy()).save(buffer, "PNG")
    return _url("image/png", buffer)


def filter_urls(filters: list[Any]) -> list[str]:
    """Zero is mid-grey, and each filter has the whole range to itself."""
    weights = (torch.tensor(one) for one in filters if len(one) in {1, 3})
    return [image_url(0.5 + one / (2 * one.abs().max() + 1e-9)) for one in weights]


def _url(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
